"""One alert for a job on 1,000 nodes, and what a large cluster asks of Prometheus.

    python benchmarks/gateway.py [--nodes N]

The gateway, Prometheus and rank 0's daemon and job are real. The other daemons are simulated, on
loopback ports of one process, each with 8 ranks that repeat a recorded H200 trace's analysis.
Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import gzip
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import msgspec
import psutil
from aiohttp import web
from msgspec.structs import replace

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from calls import Gateway, call, firing, token_files  # noqa: E402
from harness import Daemon  # noqa: E402
from nvml_double import NvmlDouble  # noqa: E402
from servers import Prometheus  # noqa: E402
from support import wait_until  # noqa: E402

from underrun.analysis import analyze, combine  # noqa: E402
from underrun.records.analysis import Analysis, without_timelines  # noqa: E402
from underrun.records.captures import ANALYSIS_FILE, Capture  # noqa: E402
from underrun.records.cluster import NodeJob, NodeSummary  # noqa: E402

GPUS = 8
REACH_TARGET_S, SCRAPE_TARGET_S, MEMORY_TARGET_MIB = 5.0, 0.05, 64
SLOW_S, STEP_S = 1.0, 0.03
CLUSTER_GPUS, SCRAPED_GPUS, SCRAPE_INTERVAL_S = 10_000, 1_000, 15


def temper(node):
    """Of each 100 nodes, one refuses connections, one never answers, and five are slow."""
    return {1: "dead", 2: "hung", **dict.fromkeys(range(3, 8), "slow")}.get(node % 100, "well")


class Fleet:
    """Nodes 1 to `count`, served by a thread."""

    def __init__(self, count, share, summaries, metrics):
        self.ordered_at = {}
        self.metrics = metrics
        self._share, self._summaries, self._sites, self._nodes = share, summaries, {}, {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._do(self._listen(count))
        self.addresses = [f"127.0.0.1:{port}" for port in self._nodes]

    def kill_some(self):
        for node, site in self._sites.items():
            if temper(node) == "dead":
                self._do(site.stop())

    def _do(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, count):
        runner = web.ServerRunner(web.Server(self._answer, access_log=None))
        await runner.setup()
        for node in range(1, count + 1):
            site = self._sites[node] = web.TCPSite(runner, "127.0.0.1", 0)
            await site.start()
        self._nodes = {address[1]: node for node, address in enumerate(runner.addresses, 1)}

    async def _answer(self, request):
        node, route = self._nodes[request.url.port], request.url.name
        if route == "metrics":
            return web.Response(text=self.metrics)
        if route == "order":
            self.ordered_at[node] = (
                time.monotonic(),
                (await request.json())["options"]["start_step"],
            )
        await asyncio.sleep({"hung": 3600, "slow": SLOW_S}.get(temper(node), 0))
        if route == "summary":
            return web.Response(body=self._summaries[node])
        answer = [self._share(node)] if route == "survey" else f"simulated-{node}"
        return web.Response(body=msgspec.json.encode(answer))


def ranks_of(node):
    return tuple(range(node * GPUS, (node + 1) * GPUS))


def make_summaries(daemon, count):
    """A real capture's record and history, with a GPU trace's analysis."""
    capture = msgspec.convert(daemon.capture(), Capture)
    stored = call(f"{daemon.url}/api/v1/captures/{capture.id}/files/{ANALYSIS_FILE}").body
    history = msgspec.json.decode(gzip.decompress(stored), type=Analysis).history
    trace = without_timelines(analyze([TESTS / "fixtures" / "traces" / "h200_input.json.gz"]))
    summaries = {}
    for node in range(1, count + 1):
        ranks = [replace(trace, rank=rank, history=history) for rank in ranks_of(node)]
        processes = tuple(replace(capture.processes[0], rank=rank) for rank in ranks_of(node))
        summary = NodeSummary(replace(capture, processes=processes), combine(ranks))
        summaries[node] = gzip.compress(msgspec.json.encode(summary), 3)
    return summaries


def full_node(scrape):
    """The scrape of a node with one rank, as it would be with a rank on each GPU."""
    lines = []
    for line in scrape.splitlines():
        copies = range(GPUS if 'rank="0"' in line else 1)
        lines += [line.replace('rank="0"', f'rank="{rank}"') for rank in copies]
    return "\n".join(lines) + "\n"


def watch(daemon, done):
    """The slowest scrape, and the most memory of the daemon and its NVML child, until `done()`."""
    process = psutil.Process(daemon.program.pid)
    children = [child for child in process.children() if "nvml" in " ".join(child.cmdline())]
    resident, slowest_s, most = [process, *children], 0.0, 0
    while not done():
        began = time.perf_counter()
        daemon.scrape()
        slowest_s = max(slowest_s, time.perf_counter() - began)
        most = max(most, sum(one.memory_full_info().pss for one in resident))
        time.sleep(0.1)
    return slowest_s, most / 2**20


def reach(directory, daemon, fleet, job_id):
    count = len(fleet.addresses)
    fleet.metrics = f'underrun_job_info{{job_id="{job_id}"}} 1\n'
    targets = [daemon.url, *fleet.addresses]
    with (
        Prometheus(directory / "reach", targets, scrape_interval="15s") as prometheus,
        Gateway(directory, prometheus={"url": prometheus.url}) as gateway,
    ):
        prometheus.wait_for(f"count(underrun_job_info) == {count + 1}")
        fleet.kill_some()
        began = time.monotonic()
        answer = call(f"{gateway.url}/api/v1/alerts", firing({"job_id": job_id}))
        assert answer.status == 200, answer.body
        scrape_s, memory_mib = watch(daemon, lambda: "Capture 2" in gateway.output)
        verdict_s = time.monotonic() - began
        cpu_s = sum(psutil.Process(gateway.pid).cpu_times()[:2])
        peak = Path(f"/proc/{gateway.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    capture = daemon.captures()[0]
    assert capture["state"] == "done", capture["reason"]
    silent = sum(temper(node) in ("dead", "hung") for node in range(1, count + 1))
    notes = Counter(node["note"] for node in capture["nodes"] if node["note"])
    assert notes.total() == silent, notes
    times, steps = zip(*fleet.ordered_at.values(), strict=True)
    assert len(times) == count - silent and len(set(steps)) == 1 and None not in steps
    reach_s, ranks = max(times) - began, sum(len(node["ranks"]) for node in capture["nodes"])
    print(f"{count:,} simulated daemons, {silent} of them dead or hung:")
    print(f"  alert to the last live daemon's order  {reach_s:.1f} s (target {REACH_TARGET_S:.0f})")
    print(f"  alert to the verdict of {ranks:,} ranks    {verdict_s:.1f} s")
    print(f"  gateway                                {int(peak) >> 10} MiB, {cpu_s:.1f} CPU s")
    print(f"  storing daemon                         {memory_mib:.0f} MiB PSS, ", end="")
    print(f"slowest scrape {scrape_s * 1000:.0f} ms")
    return (
        reach_s < REACH_TARGET_S and scrape_s < SCRAPE_TARGET_S and memory_mib < MEMORY_TARGET_MIB
    )


def load_on_prometheus(directory, metrics):
    per_node = sum(not line.startswith("#") for line in metrics.splitlines())
    fleet = Fleet(SCRAPED_GPUS // GPUS, None, None, metrics)
    with Prometheus(directory / "load", fleet.addresses, scrape_interval="2s") as prometheus:
        process = psutil.Process(prometheus.program.pid)
        empty = process.memory_info().rss
        prometheus.wait_for(f"sum(count_over_time(up[5m]) >= bool 15) == {len(fleet.addresses)}")
        grown = process.memory_info().rss - empty
    series = per_node * CLUSTER_GPUS // GPUS
    print(f"A node with {GPUS} GPUs and {GPUS} ranks has {per_node:,} series.")
    print(f"  {SCRAPED_GPUS:,} GPUs add {grown / 2**20:.0f} MiB to Prometheus after 15 scrapes")
    print(f"  {CLUSTER_GPUS:,} GPUs are {series:,} series, ", end="")
    print(f"{series / SCRAPE_INTERVAL_S:,.0f} samples a second at {SCRAPE_INTERVAL_S} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=1000)
    count = parser.parse_args().nodes
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        double = NvmlDouble(directory / "nvml", GPUS)
        daemon = stack.enter_context(Daemon(double.env, auth=token_files(directory)))
        ranks = {"RANK": "0", "WORLD_SIZE": str((count + 1) * GPUS)}
        job = daemon.train("train.py", steps=100, env=ranks)
        for gpu in range(GPUS):
            double.set(gpu, processes=[job.pid], utilization=20)
        wait_until(lambda: len(daemon.metric("underrun_job_gpu_info")) == GPUS, "the job's GPUs")
        job_id, summaries = daemon.status()["jobs"][0]["job"]["id"], make_summaries(daemon, count)
        metrics = full_node(daemon.scrape())
        step = daemon.processes()[0]["steps"]

        def share(node):
            return NodeJob(job_id, f"node{node}", ranks_of(node), start_step=step, step_s=STEP_S)

        fleet = Fleet(count, share, summaries, "")
        met = reach(directory, daemon, fleet, job_id)
        load_on_prometheus(directory, metrics)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
