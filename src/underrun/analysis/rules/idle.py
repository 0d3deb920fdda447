"""The process holds a GPU, and has been given nothing to do."""

from underrun.analysis.evidence import stacks
from underrun.analysis.evidence.history import RecordingView
from underrun.analysis.phrases import percent, sentences
from underrun.analysis.rules import hang
from underrun.analysis.rules.base import Rule, found
from underrun.records.findings import Finding
from underrun.text import duration

_MOSTLY = 0.5
_MIN_SAMPLES = 10


def find(history: RecordingView) -> Finding | None:
    recording, stack = history.recording, history.training_stack
    if history.process.pid in history.context.silent:
        return None
    # A job that trains has data of its own. If it waits on a socket or a queue, it hangs.
    serves = recording.work == "inference" or not (recording.step_count or recording.loaders)
    if hang.has_stopped(history):
        # Python's own prompt runs no Python code.
        if stacks.awaits_a_command(stack) or (recording.samples and not recording.threads):
            return found("prompt", idle_s=recording.step_age_s)
        if serves and (stacks.awaits_a_request(stack) or stacks.awaits_an_item(stack)):
            return found("no_requests", stacks.users_line(stack), idle_s=recording.step_age_s)
    samples = [sample for sample in history.samples if sample.at_s >= history.start_s]
    if not serves or len(samples) < _MIN_SAMPLES:
        return None
    waiting_s = sum(s.weight_s for s in samples if stacks.awaits_a_request(s.stack))
    share = waiting_s / sum(sample.weight_s for sample in samples)
    # An event loop also waits while other threads work.
    if share > _MOSTLY and (history.utilization or 0) < _MOSTLY:
        return found("few_requests", share=share)
    return None


def describe(finding: Finding) -> str:
    m = finding.measurements
    if finding.variant == "few_requests":
        return f"The process waited for requests {percent(m['share'])} of the time."
    what = "a cell or a command" if finding.variant == "prompt" else "a request"
    return sentences(
        f"The process is waiting for {what}{f' at {finding.site}' if finding.site else ''}.",
        "idle_s" in m and f"Its last step was {duration(m['idle_s'])} ago.",
    )


RULE = Rule(describe, find=find)
