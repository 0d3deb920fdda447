"""What the page says, read without a browser."""

import re
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from underrun.records.analysis import JobAnalysis, TraceAnalysis
from underrun.records.captures import Verdict
from underrun.records.causes import CAUSES
from underrun.report.html import render


def words(analysis, **options):
    page = render(analysis, title="a title", **options)
    return " ".join(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", page).split())


def test_the_sections_come_in_order_with_the_verdict_first(make_trace):
    text = words(make_trace())
    order = [
        "It waits in", "at most 2.5", "num_workers=8", "train.py:42", "time went", "Lesser causes",
        "Timeline", "Steps", "41.5 TFLOP/s", "11.2 GiB/s", "Top GPU kernels", "Top host ops",
        "ui.perfetto.dev",
    ]  # fmt: skip
    assert sorted(order, key=text.index) == order
    assert "underrun export" not in text


def test_a_capture_adds_its_facts_and_its_own_verdict(make_trace, make_capture):
    verdict = Verdict("memory_growth", "It grows.", "Detach the loss.")
    text = words(make_trace(), capture=make_capture(verdict=verdict))
    for fact in (
        "low_utilization", "Utilization was 12%", "2027-01-15 08:00:00 UTC", "250 ms",
        "Cut by loader.", "underrun export c-1234", "It grows.", "Add workers.",
    ):  # fmt: skip
        assert fact in text


def test_a_capture_without_a_trace_offers_none(make_capture):
    text = words(None, capture=make_capture(verdict=Verdict("hang", "Stuck.", "Look.")))
    assert "Stuck." in text
    assert "perfetto" not in text


def test_a_job_without_a_gpu_is_not_said_to_have_one(make_trace):
    text = words(replace(make_trace(), gpu=None, flops=None))
    assert "Where the training thread's time went" in text.replace("&#39;", "'")
    assert not any(figure in text for figure in ("GPU busy", "GPU work", "Kernels", "FLOP"))


@pytest.mark.parametrize("cause", CAUSES)
def test_any_verdict_stands_with_no_figures_at_all(cause):
    bare = TraceAnalysis(Verdict(cause, "Too little.", ""), (), 0, {}, None)
    for analysis in (bare, JobAnalysis(bare.verdict, (bare, bare))):
        text = words(analysis)
        assert "Too little." in text
        assert not re.search(r"\b(None|nan|at most)\b", text)


@pytest.mark.parametrize("ranks", [2, 8, 500, 4096])
def test_the_straggler_is_shown_among_any_number_of_ranks(make_job, ranks):
    late = ranks - 1
    page = render(make_job(ranks, straggler=late), title="")
    assert re.search(rf'class="blamed">\s*<td>{late}</td>', page)
    assert f'aria-pressed="true">{late}<' in page
    assert ranks <= 8 or f'title="Rank {late}: ' in page
    assert len(page) < 300_000


def test_the_gain_from_a_straggler_is_all_of_its_lateness(make_job):
    assert "at most 1.96" in words(make_job(2))  # 4.9 ms late in a step of 10


def test_the_largest_analysis_stays_under_2_mb(make_job):
    job = make_job(500, name="std::array<char*, 3>, " * 200, steps=1300)
    assert len(msgspec.json.encode([rank.timeline for rank in job.ranks])) > 1_000_000
    assert len(render(job, title="").encode()) < 2_000_000


def test_the_daemon_can_import_it_without_rich_or_numpy():
    code = "import sys, underrun.report.html; print({'rich', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_history_that_decides_comes_before_the_trace(make_stalled):
    text = words(make_stalled())
    order = ["4.0", "Before the trigger", "GPU utilization 25%", "GPU memory 1 GiB", "time went"]
    assert sorted(order, key=text.index) == order
    assert "Host memory" not in text


def test_a_hang_of_many_ranks_is_a_small_page_of_grouped_stacks(make_hung):
    text = words(make_hung(1024, odd=700))
    order = ["Rank 700: MainThread", "odd one out", "fetch train.py:80", "Ranks 0-699, 701-1023"]
    assert sorted(order, key=text.index) == order
    assert "perfetto" not in text
    assert len(render(make_hung(1024), title="")) < 200_000
