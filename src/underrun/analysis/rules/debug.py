"""A debugging switch was left on."""

import numpy as np

from underrun.analysis import names
from underrun.analysis.events import Kind
from underrun.analysis.evidence import blocking_calls
from underrun.analysis.evidence.steps import find_steps
from underrun.analysis.evidence.trace import PAUSE_US, TraceView
from underrun.analysis.intervals import Intervals, count_within
from underrun.analysis.phrases import sentences, waited
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding

# The autograd engine tests each gradient with `isnan(x)._is_any_true().item()`.
_NAN_TEST = r"^aten::_is_any_true$"
_NAN_CHECK = r"^aten::(isnan|_is_any_true|item)$"
_STACK = r"traceback\.py\(\d+\): format_stack$"
_VIEW = r"^aten::(t|transpose|permute|view|_unsafe_view|expand|(un)?squeeze|slice|select)$"
_MALLOC, _FREE = r"^(cuda|hip)Malloc$", r"^(cuda|hip)Free$"
# Saving the Python stack makes an op this slow at most. A longer pause has another cause.
_STACK_US = 5000.0
# Fewer launches or frees than this may look like a switch by chance.
_ENOUGH = 8
# A shorter kernel may be over before even an ordinary launch returns.
_LONG_KERNEL_US = 20.0
# A launch that blocks takes at least this much longer than its kernel.
_ROUND_TRIP_US = 8.0


def _detects_anomalies(trace: TraceView) -> bool:
    if not len(tests := trace.host.named(_NAN_TEST)):
        return False
    nodes = trace.host.named(names.BACKWARD)
    nodes = nodes[~nodes.is_named("AccumulateGrad")]  # It returns no gradient.
    return bool(
        2 * np.count_nonzero(count_within(tests.start, nodes.start, nodes.end)) > len(nodes)
    )


def _blocks_launches(trace: TraceView) -> bool:
    gpu = trace.gpu
    tied = gpu.is_kind(Kind.KERNEL) & (trace.launch_of >= 0)
    blocked = ((gpu.start >= trace.launched_at) & (gpu.end <= trace.queued_at + 1))[tied]
    if len(blocked) < _ENOUGH or blocked.mean() < 0.8:
        return False
    if len(long := blocked[gpu.duration[tied] > _LONG_KERNEL_US]):
        return bool(long.mean() > 0.5)
    spare = (trace.queued_at - trace.launched_at - gpu.duration)[tied]
    return bool(blocked.mean() > 0.98 and np.median(spare) > _ROUND_TRIP_US)


def _lacks_a_cache(trace: TraceView) -> bool:
    """Without a cache, memory is freed between the kernels. `empty_cache()` frees all at once."""
    launches, frees = trace.kernel_launches.start, trace.calls.named(_FREE).start
    rounds = len(np.unique(np.searchsorted(launches, frees)))
    return (
        rounds >= max(_ENOUGH, len(launches) / 8)
        and len(trace.calls.named(_MALLOC)) >= len(launches) / 4
        and rounds > 2 * len(find_steps(trace))
    )


_SWITCHES = {
    "anomaly_mode": _detects_anomalies,
    "launch_blocking": _blocks_launches,
    "no_allocator_cache": _lacks_a_cache,
}
_EFFECTS = {
    "anomaly_mode": "Anomaly detection saves the Python stack at each op of the forward pass, and "
    "stops to test each gradient for NaN.",
    "launch_blocking": "Each launch waits for its kernel, as under `CUDA_LAUNCH_BLOCKING=1`.",
    "no_allocator_cache": "Each tensor's memory comes from the driver and goes back to it, as "
    "under `PYTORCH_NO_CUDA_MEMORY_CACHING=1`.",
}


def _switches(trace: TraceView) -> list[str]:
    return [name for name, is_on in _SWITCHES.items() if is_on(trace)]


def claim(trace: TraceView, unclaimed: Intervals) -> Intervals:
    """Each switch keeps the host from running ahead, so the short gaps between kernels are its."""
    if not (switches := _switches(trace)):
        return Intervals.of()
    idle, host = trace.idle, trace.host
    time = idle.where(idle.lengths <= PAUSE_US) if trace.has_gpu else Intervals.of()
    if "anomaly_mode" in switches:
        checks = host.named(_NAN_CHECK).time & host.named(names.BACKWARD).time
        time |= checks | host.named(_STACK).time
        if trace.has_gpu:
            in_ops = idle.where(idle.lengths <= _STACK_US) & trace.aten_ops.time
            time |= in_ops | blocking_calls.readbacks(trace).time
        elif not host.is_named(_STACK).any():
            time |= _saving_stacks(trace)
    if "no_allocator_cache" in switches:
        time |= host.named(f"{_MALLOC}|{_FREE}").time
    return time


def _saving_stacks(trace: TraceView) -> Intervals:
    """An estimate: each op that backward will visit begins with it, and a view does little else."""
    host = trace.host
    nodes = host.named(names.BACKWARD)
    visited = {host.names[n].split()[-1].partition("Backward")[0].lower() for n in set(nodes.name)}
    has_node = np.array([n.removeprefix("aten::").replace("_", "") in visited for n in host.names])
    ops = host[has_node[host.name] & (nodes.time.within(host.start, host.end) == 0)]
    if not len(views := ops.named(_VIEW)):
        return Intervals.of()
    return Intervals.of(ops.start, np.minimum(ops.end, ops.start + np.median(views.duration)))


def measure_trace(trace: TraceView, time: Intervals) -> Finding:
    switches = _switches(trace)
    return found(switches[0], switches=switches)


def describe(finding: Finding) -> str:
    effects = (_EFFECTS[switch] for switch in finding.measurements["switches"])
    return sentences(f"{waited(finding)} because a debugging switch is on.", *effects)


RULE = Rule(describe, sign=_NAN_TEST, claim=claim, measure_trace=measure_trace)
