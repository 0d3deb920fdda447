from types import SimpleNamespace

import psutil
import pytest

from underrun.sampling.host import HostSampler


def cpu_times(**seconds):
    return psutil.cpu_times()._make(seconds.get(mode, 0) for mode in psutil.cpu_times()._fields)


def test_this_host_is_read():
    host = HostSampler().sample()
    assert 0 < host.memory_available_bytes < host.memory_total_bytes
    assert host.cpus >= 1
    assert host.cpu_seconds["user"] > 0
    assert set(host.load) == {"1m", "5m", "15m"}
    assert host.cpu_utilization_ratio is None, "one sample gives no interval"


def test_cpu_utilization_covers_the_last_interval(monkeypatch):
    times = [
        cpu_times(user=100, idle=100, iowait=10),
        cpu_times(user=103, guest=3, idle=101, iowait=9),
    ]
    monkeypatch.setattr(psutil, "cpu_times", iter(times).__next__)
    sampler = HostSampler()
    sampler.sample()
    host = sampler.sample()
    assert host.cpu_utilization_ratio == pytest.approx(0.75)
    assert host.cpu_seconds["iowait"] == 10, "a counter never falls"


def test_a_failing_reading_costs_only_its_fields(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: 1 / 0)
    host = HostSampler(proc=tmp_path, sys=tmp_path).sample()
    assert (host.memory_total_bytes, host.pressure_seconds, host.disk_read_bytes) == (None, {}, {})
    assert host.cpu_seconds and host.load


def test_pressure_whole_disks_and_physical_interfaces(monkeypatch, tmp_path):
    for directory in ("pressure", "block/nvme0n1", "block/loop0", "class/net/eth0/device"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "pressure/io").write_text("some avg10=0.00 total=2500000\nfull avg10=0 total=7\n")
    counts = SimpleNamespace(
        read_bytes=1, write_bytes=2, busy_time=3000, bytes_recv=4, bytes_sent=5
    )
    disks = dict.fromkeys(("nvme0n1", "nvme0n1p1", "loop0"), counts)
    links = dict.fromkeys(("lo", "eth0", "veth12ab"), counts)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: disks)
    monkeypatch.setattr(psutil, "net_io_counters", lambda **_: links)
    host = HostSampler(proc=tmp_path, sys=tmp_path).sample()
    assert host.pressure_seconds == {"io": 2.5}
    assert (host.disk_written_bytes, host.disk_busy_seconds) == ({"nvme0n1": 2}, {"nvme0n1": 3})
    assert host.network_received_bytes == {"eth0": 4}
