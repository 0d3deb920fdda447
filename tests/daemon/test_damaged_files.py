"""A stored file that is damaged is named, with a remedy, and the rest of its capture is given."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from calls import call, token_files
from harness import Daemon, underrun

STORE = Path(__file__).parents[1] / "fixtures" / "store-1"
STARVED, HANG = "20261225-044946-74f501", "20261225-045000-8f8e3c"
ANALYSIS, TRACE = "analysis.json.gz", "pid1687.pt.trace.json.gz"
REMEDY = f"underrun export {STARVED} DIR"
DAMAGE = {
    "truncated": (lambda data: data[:999], "cut short"),
    "corrupt": (lambda data: data[:20] + bytes(99) + data[119:], "damaged"),
    "not gzip": (lambda data: b"junk", "damaged"),
    "empty": (lambda data: b"", "cut short"),
    "missing": (lambda data: None, "No such file"),
    "wrong JSON": (lambda data: gzip.compress(b'{"kind": "trace"}'), "not what underrun stores"),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("damaged")
    data = shutil.copytree(STORE, directory / "data")
    record = data / "captures" / STARVED / "capture.json"
    capture = json.loads(record.read_bytes())
    capture["processes"].append({"pid": 2, "files": {"trace": "pid2.json.gz"}})
    record.write_text(json.dumps(capture))
    shutil.copy(record.with_name(TRACE), record.with_name("pid2.json.gz"))
    settings = {"retention": {"max_age": "36500d"}, "auth": token_files(directory)}
    with Daemon(data_dir=str(data), **settings) as running:
        running.verdict = capture["verdict"]
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture
def spoil(daemon):
    """Damages one file of a capture, and returns the words that name the cause."""
    originals = {}

    def spoil(name, damage, capture=STARVED):
        path = Path(daemon.settings["data_dir"], "captures", capture, name)
        change, cause = DAMAGE[damage]
        originals[path] = path.read_bytes()
        path.unlink()
        if (data := change(originals[path])) is not None:
            path.write_bytes(data)
        return cause

    yield spoil
    for path, data in originals.items():
        path.write_bytes(data)


@pytest.mark.parametrize("damage", DAMAGE)
def test_show_and_the_report_give_the_verdict_without_the_analysis(daemon, spoil, damage, tmp_path):
    cause = spoil(ANALYSIS, damage)
    shown = daemon.cli("show", STARVED, "--html", tmp_path / "report.html")
    assert (shown.returncode, "input: " in shown.stdout) == (1, True)
    page = call(f"{daemon.url}/captures/{STARVED}")
    assert page.status == 200
    reports = (tmp_path / "report.html").read_text(), page.body.decode()
    assert all('<section id="verdict" class="input">' in report for report in reports)
    summary = call(f"{daemon.url}/api/v1/shares/{STARVED}/summary")
    assert summary.status == 410
    for text in (shown.stderr, *reports, summary.json["error"]):
        assert ANALYSIS in text and cause in text and REMEDY in text


def test_the_remedy_gives_the_verdict_again(daemon, spoil, tmp_path):
    spoil(ANALYSIS, "truncated")
    compared = daemon.cli("compare", HANG, STARVED)
    assert (compared.returncode, REMEDY in compared.stderr) == (1, True)
    assert daemon.json("show", STARVED)["verdict"] == daemon.verdict
    daemon.json("export", STARVED, tmp_path)
    assert json.loads(underrun("analyze", tmp_path, "--json").stdout)["verdict"]["cause"] == "input"


def test_without_traces_the_remedy_is_another(daemon, spoil):
    spoil(ANALYSIS, "missing", HANG)
    complaint = daemon.cli("show", HANG).stderr
    assert "capture again" in complaint and "export" not in complaint


@pytest.mark.parametrize(
    ("name", "damage"),
    [(ANALYSIS, "truncated"), ("surroundings.json.gz", "corrupt"), (TRACE, "missing")],
)
def test_a_lost_file_is_not_served(daemon, spoil, name, damage):
    cause = spoil(name, damage)
    answer = call(f"{daemon.url}/api/v1/captures/{STARVED}/files/{name}")
    assert answer.status == 410
    assert all(words in answer.json["error"] for words in (name, cause, "Restore"))


@pytest.mark.parametrize(("damage", "written"), [("missing", 1), ("truncated", 2)])
def test_export_writes_what_there_is_and_names_the_rest(daemon, spoil, damage, written, tmp_path):
    cause = spoil(TRACE, damage)
    result = daemon.cli("export", STARVED, tmp_path, "--json")
    assert result.returncode == 1
    assert all(words in result.stderr for words in (TRACE, cause, "Restore"))
    assert json.loads(result.stdout) == sorted(map(str, tmp_path.iterdir()))
    assert len(list(tmp_path.iterdir())) == written
