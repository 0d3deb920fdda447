import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from time import sleep

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from underrun.errors import UnderrunError
from underrun.records.captures import Capture
from underrun.records.jobs import Job
from underrun.store import Store
from underrun.store.retention import Holding, surplus

HERE = Path(__file__).parent
NOW = 1_800_000_000.0
DAY = 86400
UNLIMITED = 10**12


def capture(number, owner="uid:70001", state="done", age_s=0):
    job = Job("job", "process", owner)
    created_at = NOW - age_s + number
    return Capture(
        f"20261225-031902-{number:04}", "manual", state, "asked", created_at, job, (1,), "n"
    )


def add(store, record, size=0):
    store.save(replace(record, state="recording"))
    store.write(record.id, "trace", b"x" * size)
    store.save(record)
    return record


def numbers(store, **filters):
    return [int(record.id[-4:]) for record in store.list(**filters)]


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def store(data):
    with closing(Store(data)) as opened:
        yield opened


@pytest.fixture
def reopen(store, data, request):
    def again():
        store.close()
        request.addfinalizer((opened := Store(data)).close)
        return opened

    return again


def test_captures_are_listed_newest_first_from_any_one_thread(store):
    with ThreadPoolExecutor(1) as worker:
        list(worker.map(store.save, [capture(2), capture(3, "uid:70002"), capture(1)]))
    assert numbers(store) == [3, 2, 1]
    assert numbers(store, owner="uid:70001") == [2, 1]
    assert numbers(store, owner="uid:70001", limit=1) == [2]


def test_a_capture_is_found_by_either_end_of_its_id_among_its_owners(store):
    mine, theirs = add(store, capture(1)), add(store, capture(2, "uid:70002"))
    assert store.get(mine.id) == store.get("0001") == store.get("2026", owner="uid:70001") == mine
    assert store.get(theirs.id, owner="uid:70001") is None
    for text in ("2026", "", "%1", "*", "../x", "\0", "\udc80"):
        assert store.get(text) is None


def test_a_streamed_file_appears_only_on_commit(store):
    store.save(record := capture(1, state="recording"))
    before = store.size_bytes()
    kept, dropped = store.writer(record.id, "kept"), store.writer(record.id, "dropped")
    for writer in (kept, dropped, kept):
        writer.write(b"ab")
    assert not (store.directory(record.id) / "kept").exists()
    dropped.abort()
    kept.commit()
    kept.abort()
    assert sorted(os.listdir(store.directory(record.id))) == ["capture.json", "kept"]
    assert (store.directory(record.id) / "kept").read_bytes() == b"abab"
    assert store.size_bytes() == before + 4
    with pytest.raises(UnderrunError, match="already closed"):
        dropped.commit()


@pytest.mark.parametrize("name", ["", "..", "../x", "/x", "a\n", ".a.partial", "capture.json"])
def test_bad_names_and_ids_are_refused(store, data, name):
    store.save(record := capture(1))
    before = contents(data.parent)
    with pytest.raises(UnderrunError, match="name"):
        store.write(record.id, name, b"")
    with pytest.raises(UnderrunError, match="not a capture's id"):
        store.save(replace(record, id=name))
    assert contents(data.parent) == before


def test_nothing_is_open_to_other_users(store, data):
    add(store, capture(1))
    store.save_state("ledger", b"1")
    assert [path for path in (data, *data.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_state_outlasts_a_restart(store, reopen):
    assert store.load_state("ledger") is None
    store.save_state("ledger", b"spent")
    assert reopen().load_state("ledger") == b"spent"


def test_a_second_daemon_is_refused(store, data):
    store.save(capture(1, state="recording"))
    with pytest.raises(UnderrunError, match="Another daemon"):
        Store(data)
    assert b"recording" in (store.directory(capture(1).id) / "capture.json").read_bytes()


def test_a_newer_format_is_refused_untouched(store, data, reopen):
    store.save(capture(1, state="recording"))
    (data / "underrun-format").write_text("2\n")
    before = contents(data)
    with pytest.raises(UnderrunError, match=r"has format 2.*Upgrade"):
        reopen()
    assert contents(data) == before


def test_a_store_of_format_1_opens(tmp_path):
    with closing(Store(shutil.copytree(HERE / "format1", tmp_path / "data"))) as store:
        [record] = store.list()
        assert (record.state, record.trigger, record.verdict.cause) == ("done", "hang", "hang")
        assert (record.job.id, record.job.owner) == ("4242", "uid:1000")
        assert (store.directory(record.id) / record.processes[0].files["recording"]).is_file()


def test_opening_fails_what_was_recording_and_clears_partial_files(store, reopen):
    store.save(record := capture(1, state="recording"))
    store.writer(record.id, "trace").write(b"half")
    store.directory(capture(2).id).mkdir()
    (notes := store.directory(record.id).with_name("notes")).mkdir()
    [found] = reopen().list()
    assert (found.state, "daemon stopped" in found.reason) == ("failed", True)
    assert os.listdir(store.directory(record.id)) == ["capture.json"]
    assert sorted(os.listdir(notes.parent)) == [record.id, "notes"]


def spoil_rows(index):
    with closing(sqlite3.connect(index)) as db, db:
        db.execute("UPDATE captures SET record = x'7b'")


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        spoil_rows,
        lambda index: index.write_bytes(b""),
        lambda index: index.write_bytes(b"junk" * 5000),
        lambda index: os.truncate(index, index.stat().st_size // 2),
    ],
)
def test_a_damaged_index_is_rebuilt(store, data, reopen, damage, while_open):
    for number in (1, 2):
        add(store, capture(number))
    damage(data / "index.sqlite")
    store = store if while_open else reopen()
    add(store, capture(3))
    assert numbers(store) == [3, 2, 1]


def test_an_index_that_is_behind_catches_up(store, data, reopen):
    add(store, capture(1))
    add(store, capture(2))
    old = (data / "index.sqlite").read_bytes()
    shutil.rmtree(store.directory(capture(1).id))
    store.save(changed := replace(capture(2), reason="other"))
    add(store, capture(3))
    (data / "index.sqlite").write_bytes(old)
    assert reopen().list() == [capture(3), changed]


def test_a_damaged_record_is_listed_as_failed_and_keeps_its_files(store, reopen):
    directory = store.directory(add(store, capture(1), size=5).id)
    (directory / "capture.json").write_bytes(b'{"id": "\xff')
    [found] = reopen().list()
    assert (found.state, "is damaged" in found.reason) == ("failed", True)
    assert (directory / "trace").read_bytes() == b"xxxxx"


def test_old_captures_expire_unless_they_are_recording(store):
    add(store, old := capture(1, age_s=31 * DAY))
    add(store, capture(2, state="recording", age_s=31 * DAY))
    add(store, capture(3))
    assert store.prune(UNLIMITED, 30 * DAY, 0.5, NOW) == [old.id]
    assert numbers(store) == [3, 2]
    assert not store.directory(old.id).exists()


def test_one_owner_cannot_push_out_the_others(store):
    add(store, capture(1, "uid:70002"), size=10_000)
    for number in range(2, 20):
        add(store, capture(number), size=10_000)
        store.prune(70_000, DAY, 0.5, NOW)
    assert numbers(store) == [19, 18, 17, 1]


def test_an_administrator_may_fill_what_the_others_leave(store):
    add(store, capture(1), size=10_000)
    for number in range(2, 20):
        add(store, capture(number, "uid:0"), size=10_000)
    store.prune(70_000, DAY, 0.5, NOW)
    assert numbers(store) == [19, 18, 17, 16, 15, 1]
    assert store.size_bytes() <= 70_000


def test_one_huge_capture_does_not_empty_the_store(store):
    add(store, capture(1, "uid:70002"), size=10_000)
    add(store, capture(2), size=100_000)
    assert store.prune(70_000, DAY, 0.5, NOW) == []
    add(store, capture(3, "uid:70002"), size=10_000)
    assert store.prune(70_000, DAY, 0.5, NOW) == [capture(2).id]


def test_nothing_expires_for_a_day_after_the_clock_jumps(store, reopen):
    add(store, capture(1))
    store.prune(UNLIMITED, 30 * DAY, 0.5, NOW)
    later = NOW + 400 * DAY
    add(store, capture(2, age_s=-400 * DAY))
    assert store.prune(UNLIMITED, 30 * DAY, 0.5, later) == []
    store = reopen()
    assert store.prune(UNLIMITED, 30 * DAY, 0.5, later + DAY / 2) == []
    assert store.prune(UNLIMITED, 30 * DAY, 0.5, later + DAY) == [capture(1).id]


def test_new_captures_are_kept_after_the_clock_is_set_back(store):
    add(store, capture(1, age_s=-400 * DAY), size=10_000)
    add(store, capture(2), size=10_000)
    assert store.prune(15_000, DAY, 1, NOW) == [capture(1).id]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans(), st.integers(0, 80))))
def test_retention_keeps_its_bounds(rows):
    holdings = [Holding(str(at), owner, at, *rest) for at, (owner, *rest) in enumerate(rows)]
    limits = {"max_size_bytes": 100, "owner_bytes": 50, "administrators": ()}
    doomed = surplus(holdings, now=1000, expired_before=0, **limits)
    kept = [holding for holding in holdings if holding.id not in doomed]
    finished = [holding for holding in kept if not holding.recording]
    assert all(holding in kept for holding in holdings if holding.recording)
    assert finished[-1:] == [holding for holding in holdings if not holding.recording][-1:]
    assert sum(holding.size_bytes for holding in finished[:-1]) <= 100
    for owner in "abc":
        sizes = [holding.size_bytes for holding in finished if holding.owner == owner]
        assert sum(sizes) <= 50 or len(sizes) == 1
    assert surplus(kept, now=1000, expired_before=0, **limits) == []


def test_a_kill_at_any_moment_loses_no_finished_capture(data):
    chance = random.Random(0)
    finished = set()
    for attempt in range(int(os.environ.get("UNDERRUN_TEST_KILLS", "12"))):
        command = [sys.executable, HERE / "saver.py", data, str(attempt)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as saver:
            first = saver.stdout.readline()
            sleep(chance.uniform(0, 0.05))
            saver.kill()
            finished.update((first + saver.stdout.read()).split())
        assert saver.returncode == -9
        with closing(Store(data)) as store:
            states = {record.id: record.state for record in store.list()}
            done = {capture_id for capture_id, state in states.items() if state == "done"}
            assert finished <= done
            assert "recording" not in states.values()
            assert set(os.listdir(data / "captures")) == set(states)
            assert not list(data.rglob("*.partial"))
            for capture_id in done:
                assert (store.directory(capture_id) / "trace").read_text() == capture_id * 1000


@pytest.fixture
def small_disk(data):
    data.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", data]).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield data
    subprocess.run(["umount", "--lazy", data], check=True)


def fill(disk):
    with pytest.raises(OSError) as error, open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(b"x" * 4096)
    assert error.value.errno == errno.ENOSPC


def test_a_full_disk_fails_new_captures_until_there_is_room(small_disk, store, reopen):
    add(store, capture(1), size=10_000)
    store.save(capture(2, state="recording"))
    store.save_state("ledger", b"old")
    with pytest.raises(UnderrunError, match=r"No space left.*Free some space"):
        store.write(capture(2).id, "trace", b"x" * 600_000)
    assert not list(small_disk.rglob("*.partial"))
    for attempt in (
        lambda: store.save(capture(2)),
        lambda: store.save(capture(3, state="recording")),
        lambda: store.save(replace(capture(1), reason="other")),
        lambda: store.save_state("ledger", b"new"),
    ):
        fill(small_disk)
        with pytest.raises(UnderrunError, match="No space left"):
            attempt()
    assert [record.state for record in store.list()] == ["failed", "failed", "done"]
    assert "No space left" in store.get("0002").reason
    assert (store.get("0001"), store.load_state("ledger")) == (capture(1), b"old")

    (small_disk / "filler").unlink()
    add(store, capture(4))
    store.prune(UNLIMITED, DAY, 1, NOW)
    listed = store.list()
    assert [record.state for record in listed] == ["done", "failed", "failed", "done"]
    assert reopen().list() == listed


def test_a_store_opens_and_is_pruned_on_a_full_disk(small_disk, store, reopen):
    add(store, capture(1), size=200_000)
    add(store, capture(2))
    store.save(capture(3, state="recording"))
    store.close()
    (small_disk / "index.sqlite").unlink()
    fill(small_disk)
    store = reopen()
    assert [record.state for record in store.list()] == ["failed", "done", "done"]
    store.prune(100_000, DAY, 1, NOW)
    add(store, capture(4), size=50_000)
    assert numbers(store) == [4, 3, 2]
    assert (small_disk / "index.sqlite").stat().st_size > 0


def test_a_read_only_disk_is_listed_and_used_once_it_is_writable(small_disk, store, reopen):
    add(store, capture(1))
    store.save(capture(2, state="recording"))
    store.close()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    store = reopen()
    with pytest.raises(UnderrunError, match=r"Read-only file system.*Mount it writable"):
        store.save(capture(3))
    assert [record.state for record in store.list()] == ["failed", "failed", "done"]
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    add(store, capture(4))
    assert numbers(store) == [4, 3, 2, 1]
