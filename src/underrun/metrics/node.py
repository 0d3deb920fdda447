"""The metrics of the host, and of the daemon itself."""

from collections.abc import Mapping

from underrun import __version__
from underrun.metrics.model import Group, Metric, info
from underrun.records.causes import CAUSES
from underrun.records.samples import HostSample, SourceState
from underrun.records.snapshot import Snapshot
from underrun.triggers.table import TITLES


def _from_zero(counts: Mapping[str, int]) -> dict[str, int]:
    return {**dict.fromkeys(TITLES, 0), **counts}


# fmt: off
HOST: Group[HostSample] = Group(
    (),
    lambda s: [((), s.host)] if s.host else [],
    (
        Metric("underrun_cpu_utilization_ratio", lambda h: h.cpu_utilization_ratio,
               "Share of all CPU time that was used in the last sampling interval."),
        Metric("underrun_cpu_seconds_total", lambda h: h.cpu_seconds,
               "Time of all CPUs in each mode.", by="mode"),
        Metric("underrun_cpus", lambda h: h.cpus,
               "Logical CPUs."),
        Metric("underrun_load_average", lambda h: h.load,
               "Tasks that run or wait, averaged over 1m, 5m and 15m.", by="window"),
        Metric("underrun_memory_total_bytes", lambda h: h.memory_total_bytes,
               "The host's memory."),
        Metric("underrun_memory_available_bytes", lambda h: h.memory_available_bytes,
               "Memory that can be had without swapping."),
        Metric("underrun_pressure_seconds_total", lambda h: h.pressure_seconds,
               "Time in which some task waited for cpu, memory or io.", by="resource"),
        Metric("underrun_disk_read_bytes_total", lambda h: h.disk_read_bytes,
               "Read from the disk.", by="device"),
        Metric("underrun_disk_written_bytes_total", lambda h: h.disk_written_bytes,
               "Written to the disk.", by="device"),
        Metric("underrun_disk_busy_seconds_total", lambda h: h.disk_busy_seconds,
               "Time in which the disk had work.", by="device"),
        Metric("underrun_network_received_bytes_total", lambda h: h.network_received_bytes,
               "Received by the interface, without RDMA.", by="device"),
        Metric("underrun_network_transmitted_bytes_total", lambda h: h.network_transmitted_bytes,
               "Sent by the interface, without RDMA.", by="device"),
    ),
)

SOURCE: Group[SourceState] = Group(
    ("source",),
    lambda s: (((name,), state) for name, state in s.sources.items()),
    (
        Metric("underrun_source_up", lambda s: s.error is None,
               "Whether the source, nvml or host, answers. `underrun status` says why not."),
        Metric("underrun_source_last_success_timestamp_seconds", lambda s: s.last_success_at,
               "When the source last answered."),
        Metric("underrun_source_failures_total", lambda s: s.failures,
               "Attempts to read the source that failed."),
    ),
)

DAEMON: Group[Snapshot] = Group(
    (),
    lambda s: [((), s)],
    (
        Metric("underrun_registered_processes", lambda s: len(s.processes),
               "Training processes whose agent is connected."),
        Metric("underrun_trigger_firings_total", lambda s: _from_zero(s.firings),
               "Episodes noticed, whether or not a capture followed.", by="trigger"),
        Metric("underrun_captures_total", lambda s: _from_zero(s.captures),
               "Captures that are done.", by="trigger"),
        Metric("underrun_capture_failures_total", lambda s: _from_zero(s.failed_captures),
               "Captures that failed. `underrun list` says why.", by="trigger"),
        Metric("underrun_verdicts_total", lambda s: dict.fromkeys(CAUSES, 0) | s.verdicts,
               "Verdicts given.", by="cause"),
        Metric("underrun_capture_pause_seconds_total", lambda s: s.capture_pause_seconds,
               "Time that captures held up training."),
        Metric("underrun_refusals_total", lambda s: s.refusals,
               "Connections and messages of peers that were refused."),
        Metric("underrun_store_bytes", lambda s: s.store_bytes,
               "Size of the stored captures."),
        Metric("underrun_store_up", lambda s: s.store_up,
               "Whether `data_dir` answers. While it hangs, nothing is captured."),
        Metric("underrun_paused", lambda s: s.paused,
               "Whether `underrun pause` has released the GPUs."),
        Metric("underrun_settings_last_load_successful", lambda s: s.settings_ok,
               "Whether the last load of the settings succeeded."),
        Metric("underrun_last_cycle_timestamp_seconds", lambda s: s.last_cycle_at,
               "When the daemon's loop last ran."),
    ),
)

BUILD: Group[None] = Group(
    ("version",),
    lambda _: [((__version__,), None)],
    (info("underrun_build_info", "The daemon's version."),),
)
# fmt: on
