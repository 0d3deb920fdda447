"""What a released daemon stored opens whole. These fixtures are never recorded again."""

import shutil
from pathlib import Path

from harness import Daemon

STORE = Path(__file__).parents[1] / "fixtures" / "store-1"


def test_a_store_of_format_1_is_listed_shown_reported_and_exported(tmp_path):
    data = shutil.copytree(STORE, tmp_path / "data")
    with Daemon(data_dir=str(data), retention={"max_age": "36500d"}) as daemon:
        hang, starved = daemon.json("list")
        assert (hang["verdict"]["cause"], hang["verdict"]["rank"]) == ("hang", 1)
        assert (starved["trigger"], starved["verdict"]["cause"]) == ("utilization_drop", "input")
        for capture, words in ((hang, "wait_for_peers"), (starved, "NVIDIA H200")):
            report = tmp_path / "report.html"
            assert words in daemon.cli("show", capture["id"], "--html", report).stdout
            assert words in report.read_text()
        (exported,) = daemon.json("export", starved["id"], tmp_path)
        assert "afresh" not in daemon.program.output
    (stored,) = STORE.rglob("*.pt.trace.json.gz")
    assert Path(exported).read_bytes() == stored.read_bytes()
