"""HTTP for tests: a client, a server that answers as told, tokens, certificates and a gateway."""

import contextlib
import http.client
import http.server
import json
import re
import subprocess
import threading
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import yaml
from harness import UNDERRUN, Program
from support import require_program

CONTROL, READ = "control-token", "read-token"


def token_files(directory):
    """The `auth` section of the settings. The files are saved as on Windows."""
    auth = {}
    for key, token in (("control_token_file", CONTROL), ("read_token_file", READ)):
        path = Path(directory) / key
        path.write_text(f"\ufeff{token}\r\n")
        auth[key] = str(path)
    return auth


def call(url, body=None, token=CONTROL, headers=None, context=None):
    """Posts `body` if there is one, as JSON unless it is bytes. It follows no redirect."""
    parts = urllib.parse.urlsplit(url)
    if context:
        connection = http.client.HTTPSConnection(parts.netloc, timeout=120, context=context)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=120)
    headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(connection):
        path = url.partition(parts.netloc)[2]
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        content = response.read()
    is_json = response.headers.get_content_type() == "application/json"
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        body=content,
        json=json.loads(content) if is_json else None,
    )


def firing(*label_sets, starts_at="2026-01-01T00:00:00Z", status="firing"):
    """A body as Alertmanager sends it."""
    alerts = [
        {"status": status, "labels": {"alertname": "Low", **labels}, "startsAt": starts_at}
        for labels in label_sets
    ]
    return {"version": "4", "status": status, "receiver": "underrun", "alerts": alerts}


class Stub(http.server.ThreadingHTTPServer):
    """Keeps each request. `answer(path)` gives a status, a JSON value and perhaps headers."""

    def __init__(self, answer=lambda path: (200, {})):
        self.requests = requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(SimpleNamespace(path=self.path, body=body, headers=self.headers))
                status, value, *headers = answer(self.path)
                self.send_response(status)
                for name, text in headers:
                    self.send_header(name, text)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def certificate(directory, name):
    """A self-signed one for 127.0.0.1, which is its own authority: `cert_file` and `key_file`."""
    files = {key: str(Path(directory) / f"{name}.{key}") for key in ("cert_file", "key_file")}
    command = (
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} "
        "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    )
    outputs = ["-out", files["cert_file"], "-keyout", files["key_file"]]
    subprocess.run(
        [require_program("openssl"), *command.split(), *outputs], check=True, capture_output=True
    )
    return files


class Gateway(Program):
    """`underrun gateway`, with the tokens of `token_files`. Keywords are settings."""

    def __init__(self, directory, daemons=None, **settings):
        directory = Path(directory) / "gateway"
        directory.mkdir(parents=True)
        self.auth = token_files(directory)
        daemons = {"token_file": self.auth["control_token_file"], **(daemons or {})}
        settings = {"listen": "127.0.0.1:0", "auth": self.auth, "daemons": daemons, **settings}
        (config := directory / "settings.yaml").write_text(yaml.safe_dump(settings))
        super().__init__([*UNDERRUN, "gateway", "--config", config], directory / "log")
        self.wait_for("listens on")
        self.url = "http://" + re.search(r"listens on (\S+)", self.output)[1]

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.output, self.output
