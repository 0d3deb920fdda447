"""A real Kubernetes API server on loopback. It stores objects; no pod runs."""

import contextlib
import json
import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support import free_port, require_program, wait_until


@dataclass
class Cluster:
    url: str
    ca_file: Path
    kubeconfig: Path
    """An administrator's."""

    def kubectl(self, *arguments, stdin=None):
        command = [require_program("kubectl"), f"--cache-dir={self.kubeconfig.parent}", *arguments]
        environment = os.environ | {"KUBECONFIG": str(self.kubeconfig)}
        result = subprocess.run(
            command, input=stdin, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr)
        return result.stdout

    def create(self, manifest):
        """The object as the server stored it."""
        return json.loads(self.kubectl("create", "-f-", "-ojson", stdin=json.dumps(manifest)))


@contextlib.contextmanager
def running_cluster(directory):
    """Yields a `Cluster` with RBAC on. Its files and logs are in `directory`."""
    etcd, api_server, openssl = map(require_program, ("etcd", "kube-apiserver", "openssl"))
    require_program("kubectl")
    key = directory / "accounts.key"
    subprocess.run([openssl, "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    port = free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    cluster = Cluster(
        f"https://127.0.0.1:{port}", directory / "apiserver.crt", directory / "kubeconfig"
    )
    _write_kubeconfig(cluster, token)
    etcd_flags = {
        "data-dir": directory / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "unsafe-no-fsync": "true",
    }
    api_flags = {
        "etcd-servers": clients,
        "cert-dir": directory,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "token-auth-file": directory / "tokens.csv",
        "authorization-mode": "RBAC",
        "allow-privileged": "true",
        "service-account-issuer": cluster.url,
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    with _running(etcd, etcd_flags, directory), _running(api_server, api_flags, directory) as api:
        wait_until(lambda: api.poll() is not None or _is_ready(cluster), "kube-apiserver")
        assert api.poll() is None, (directory / "kube-apiserver.log").read_text()[-2000:]
        yield cluster


@contextlib.contextmanager
def _running(program, flags, directory):
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with (
        open(directory / f"{Path(program).name}.log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _write_kubeconfig(cluster, token):
    server = {"server": cluster.url, "certificate-authority": str(cluster.ca_file)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    cluster.kubeconfig.touch(mode=0o600)
    cluster.kubeconfig.write_text(json.dumps(config))


def _is_ready(cluster):
    with contextlib.suppress(RuntimeError):
        return cluster.ca_file.exists() and cluster.kubectl("get", "--raw=/readyz") == "ok"
    return False
