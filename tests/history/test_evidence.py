"""A job writes its own recording, and may write anything."""

import gzip
import io
import struct

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.console import Console

from underrun.analysis import compare
from underrun.analysis.capture import analyze_capture
from underrun.analysis.evidence.files import MAX_BYTES
from underrun.errors import UnderrunError
from underrun.protocol import STEP_COLUMNS
from underrun.records.analysis import Analysis
from underrun.records.captures import CONTEXT_FILE
from underrun.records.recording import StackSample, Thread
from underrun.report.html import render
from underrun.report.terminal import print_analysis

SAVE = (1, "torch/serialization.py:9:save train.py:40:store", "checkpoint")
FLAWS = {
    "a stack that it": {"threads": (Thread("t", True, 99),)},
    "stack that it does not": {"samples": (StackSample(1, 1, -1, None),)},
    "a frame that it": {"frames": ()},
    "not whole rows": {"steps": b"123"},
    "not a plausible number": {"steps": struct.pack("<d", float("nan")) * len(STEP_COLUMNS)},
    "out of range": {"now_s": 1e308},
    "Expected `float`": {"now_s": float("nan")},
}


@pytest.mark.parametrize("says", FLAWS)
def test_a_damaged_recording_is_refused_or_left_out_beside_sound_ones(capture, process, says):
    ranks = [process(rank, 3).train(300, SAVE, every=20) for rank in range(3)]
    stored = capture.store(*ranks)
    capture.write("100.recording", replace(ranks[0].recording(), **FLAWS[says]))
    analysis = analyze_capture(stored, capture.path)
    assert analysis.verdict.cause == "checkpoint"
    assert any(says in warning for warning in analysis.warnings)
    with pytest.raises(UnderrunError, match=says):
        analyze_capture(replace(stored, processes=stored.processes[:1]), capture.path)


@pytest.mark.parametrize(
    ("data", "says"),
    [(gzip.compress(b"x" * (MAX_BYTES + 1), 1), "over the limit"), (b"junk", "cannot be read")],
    ids=["bomb", "junk"],
)
def test_a_trace_counts_without_its_recording_and_the_reverse(capture, process, data, says):
    for name, cause, warns in (
        ("100.recording", "sync", says),
        (CONTEXT_FILE, "sync", says),
        ("100.trace", "healthy", "100.trace"),
    ):
        stored = capture.store(process(trace="sync").train(300), trigger="manual")
        (capture.path / name).write_bytes(data)
        analysis = analyze_capture(stored, capture.path)
        assert analysis.verdict.cause == cause
        assert any(warns in warning for warning in analysis.warnings)


def test_a_silent_process_alone_is_no_evidence(capture, process):
    job = process().train(10)
    job.silent = "it is stopped"
    with pytest.raises(UnderrunError, match="no whole step and no stacks"):
        capture(job, trigger="hang")


def test_a_capture_with_no_trace_is_not_compared_as_if_it_took_no_time(capture, process):
    with pytest.raises(UnderrunError, match="no trace"):
        compare(capture(process().train(10)), capture(process(trace="sync").train(10)))


NUMBERS = st.sampled_from([0.0, -1.0, 5e-324, 1e-9, 0.01, 1.0, 10.0, 12.0, 1e11, -1e11])


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    rows=st.lists(st.tuples(*[NUMBERS] * len(STEP_COLUMNS)), max_size=8),
    samples=st.lists(
        st.tuples(NUMBERS, NUMBERS, st.integers(0, 3), st.sampled_from([None, "data", "x"])),
        max_size=12,
    ),
    clock=st.tuples(NUMBERS, st.none() | NUMBERS),
    trigger=st.sampled_from(["slowdown", "manual", "hang"]),
)
@pytest.mark.filterwarnings("error")
def test_any_numbers_give_a_verdict_that_can_be_stored_and_shown(
    capture, process, rows, samples, clock, trigger
):
    job = process(0, 2).train(100)
    job.gpu = lambda at: (0.3, 2**30, ())
    stored = capture.store(job, process(1, 2).train(100), trigger=trigger)
    steps = b"".join(struct.pack(f"<{len(row)}d", *row) for row in sorted(rows))
    forged = {"steps": steps, "samples": samples, "now_s": clock[0], "stalled_s": clock[1]}
    capture.write("100.recording", replace(job.recording(), **forged))
    encoded = msgspec.json.encode(analyze_capture(stored, capture.path))
    analysis = msgspec.json.decode(encoded, type=Analysis)
    assert len(analysis.ranks) == 2
    assert analysis.verdict.cause in render(analysis, title="")
    print_analysis(analysis, Console(file=io.StringIO()))


def test_columns_are_found_by_name_and_unknown_ones_are_skipped(capture, process):
    job = process().train(300, SAVE, every=20)
    stored, recording = capture.store(job), job.recording()
    expected = analyze_capture(stored, capture.path)
    names = ("later", *reversed([name for name in STEP_COLUMNS if name != "compile"]))
    rows = [
        {**dict(zip(STEP_COLUMNS, row, strict=True)), "later": float("nan")} for row in job.rows
    ]
    steps = b"".join(struct.pack(f"<{len(names)}d", *map(row.get, names)) for row in rows)
    newer = msgspec.to_builtins(replace(recording, steps=steps, step_columns=names))
    for table in ("frames", "samples"):
        newer[table] = [[*row, "later"] for row in newer[table]]
    capture.write("100.recording", newer)
    assert analyze_capture(stored, capture.path) == expected
    assert expected.verdict.cause == "checkpoint"
