"""The daemon's CPU, memory and scrapes, over the NVML double."""

import contextlib
import http.client
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil
from harness import TRIGGERS, Daemon, Program
from nvml_double import NvmlDouble
from support import free_port, wait_until

MEASURE_S = 60
SCRAPE_PERIOD_S = 15
PROMETHEUS_HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
}
DEFAULT_TRIGGERS = {name: {"enabled": True} for name in TRIGGERS}
# It would otherwise guess its own address by opening a socket toward a private one.
NVITOP = "import nvitop_exporter.cli as cli; cli.get_ip_address = lambda: '127.0.0.1'; cli.main()"


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_s(pid):
    tasks = (task for p in family(pid) for task in Path(f"/proc/{p.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def pss_mib(pid):
    return sum(process.memory_full_info().pss for process in family(pid)) / 2**20


def scrape_ms(port, headers=PROMETHEUS_HEADERS):
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics", headers=headers)
        assert connection.getresponse().read()
    return (time.perf_counter() - began) * 1000


def port_of(daemon):
    return int(daemon.url.rpartition(":")[2])


def cpu_s_per_minute(ports_by_pid):
    before = {pid: cpu_s(pid) for pid in ports_by_pid}
    for _ in range(MEASURE_S // SCRAPE_PERIOD_S):
        for port in ports_by_pid.values():
            scrape_ms(port)
        time.sleep(SCRAPE_PERIOD_S)
    return [(cpu_s(pid) - before[pid]) * 60 / MEASURE_S for pid in ports_by_pid]


@contextlib.contextmanager
def busy_node(scratch, gpus, processes):
    """A daemon with its default triggers, and simulated agents spread over busy GPUs."""
    nvml = NvmlDouble(scratch / f"nvml{gpus}", gpus=gpus)
    with Daemon(nvml.env, DEFAULT_TRIGGERS) as daemon:
        crowd = Path(__file__).with_name("crowd.py")
        daemon.run(
            sys.executable, crowd, daemon.socket, processes, env={"PYTHONPATH": ":".join(sys.path)}
        )
        registered = "underrun_registered_processes"
        wait_until(lambda: daemon.metric(registered) == [processes], "the agents", 300)
        pids = [process["pid"] for process in daemon.processes()]
        for gpu in range(gpus):
            nvml.set(gpu, utilization=95, processes=pids[gpu::gpus])
        time.sleep(40)  # Until the triggers' windows are full.
        yield daemon, nvml


def beside_nvitop(scratch, peers):
    python, port = peers.program("python"), free_port()
    flags = ("--hostname=node", "--bind-address=127.0.0.1", f"--port={port}", "--interval=1")
    with (
        busy_node(scratch, 8, 8) as (daemon, nvml),
        Program((python, "-c", NVITOP, *flags), scratch / "log", nvml.env) as nvitop,
    ):
        time.sleep(10)
        ports = {daemon.program.pid: port_of(daemon), nvitop.pid: port}
        ours, theirs = cpu_s_per_minute(ports)
        figure = f"CPU s a minute, 8 GPUs: {ours:.2f}; nvitop-exporter {theirs:.2f}"
        yield figure, ours <= 0.6 * theirs
        ours, theirs = map(pss_mib, ports)
        yield f"PSS: {ours:.0f} MiB; nvitop-exporter {theirs:.0f} MiB", None
        for form, headers in (("as by Prometheus", PROMETHEUS_HEADERS), ("as plain text", {})):
            times = [[scrape_ms(each, headers) for each in ports.values()] for _ in range(200)]
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            figure = f"Median scrape, {form}: {ours:.1f} ms; nvitop-exporter {theirs:.1f} ms"
            yield figure, ours <= theirs


def scrapes_during_captures(scratch, _):
    nvml = NvmlDouble(scratch, gpus=8)
    with Daemon(nvml.env) as daemon:
        job = daemon.run(sys.executable, Path(__file__).with_name("job.py"), "events", 20_000)
        daemon.wait_for_steps(job, 5)
        captures = threading.Thread(target=lambda: [daemon.capture() for _ in range(15)])
        captures.start()
        times = []
        while captures.is_alive():
            times.append(scrape_ms(port_of(daemon)))
            time.sleep(0.02)
        assert len(daemon.captures("done")) == 15
    p99 = statistics.quantiles(times, n=100)[-1]
    yield f"Scrape during 15 captures: p99 {p99:.1f} ms of {len(times)}", None


def at_scale(scratch, _):
    costs = []
    for gpus, processes in ((8, 64), (80, 640)):
        with busy_node(scratch, gpus, processes) as (daemon, _):
            (cpu,) = cpu_s_per_minute({daemon.program.pid: port_of(daemon)})
            scrape = statistics.median(scrape_ms(port_of(daemon)) for _ in range(30))
            costs.append((cpu, pss_mib(daemon.program.pid), scrape))
    for name, small, large in zip(("CPU s a minute", "PSS MiB", "Scrape ms"), *costs, strict=True):
        figure = (
            f"{name}: {small:.2f} with 8 GPUs and 64 processes, {large:.2f} with ten times that"
        )
        yield figure, None
