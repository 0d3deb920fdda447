"""Real Prometheus and Alertmanager on loopback. Each ends with its `with` block."""

import contextlib
import json
import urllib.parse
import urllib.request
from pathlib import Path

import yaml
from harness import Program
from support import free_port, require_program, wait_until


class _Server(contextlib.ExitStack):
    def __init__(self, directory, name):
        super().__init__()
        self.directory = Path(directory) / name
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config = self.directory / "config.yml"
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self._name = name

    def __enter__(self):
        command = [
            require_program(self._name),
            f"--config.file={self.config}",
            f"--web.listen-address={self.address}",
            *self._flags(),
        ]
        self.program = self.enter_context(Program(command, self.directory / "log"))
        try:
            wait_until(self._ready, self._name)
        except BaseException:
            self.close()
            raise
        return self

    def get(self, path, **parameters):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"{self.url}{path}?{urllib.parse.urlencode(parameters)}"
        with direct.open(url, timeout=30) as response:
            return response.read()

    def _ready(self):
        assert self.program.process.poll() is None, self.program.output
        with contextlib.suppress(OSError):
            return self.get("/-/ready") is not None


class Prometheus(_Server):
    """Scrapes `targets` (`host:port` or URLs) as the job `underrun`, and evaluates, every second.

    Other keywords are settings of that scrape job. Prometheus finds its targets about 5 s after
    it starts: see `wait_for`.
    """

    def __init__(self, directory, targets=(), rule_files=(), alertmanager=None, **scrape):
        super().__init__(directory, "prometheus")
        addresses = [target.rpartition("//")[2] for target in targets]
        job = {"job_name": "underrun", "static_configs": [{"targets": addresses}], **scrape}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [job],
            "rule_files": [str(Path(path).absolute()) for path in rule_files],
        }
        if alertmanager:
            receivers = [{"static_configs": [{"targets": [alertmanager.address]}]}]
            config["alerting"] = {"alertmanagers": receivers}
        self.config.write_text(yaml.safe_dump(config))

    def query(self, promql):
        """The API's `result`: for a vector, `[{"metric": {...}, "value": [time, "1"]}]`."""
        return json.loads(self.get("/api/v1/query", query=promql))["data"]["result"]

    def wait_for(self, promql):
        """The first result that is not empty."""
        return wait_until(lambda: self.query(promql), promql)

    def _flags(self):
        return [f"--storage.tsdb.path={self.directory / 'data'}", "--rules.alert.resend-delay=1s"]


class Alertmanager(_Server):
    """`config` is its whole configuration, as a dictionary."""

    def __init__(self, directory, config):
        super().__init__(directory, "prometheus-alertmanager")
        self.config.write_text(yaml.safe_dump(config))

    def alerts(self):
        return json.loads(self.get("/api/v2/alerts"))

    def _flags(self):
        return [f"--storage.path={self.directory / 'data'}", "--cluster.listen-address="]
