import errno
import os
import random
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from time import sleep

import pytest
from msgspec.structs import replace
from store.examples import DAY, NOW, UNLIMITED, add, capture, numbers

from underrun.errors import UnderrunError
from underrun.store import Store

HERE = Path(__file__).parent


def test_opening_fails_what_was_recording_and_clears_partial_files(store, reopen):
    store.save(record := capture(1, state="recording"))
    store.writer(record.id, "trace").write(b"half")
    store.directory(capture(2).id).mkdir()
    (notes := store.directory(record.id).with_name("notes")).mkdir()
    [found] = reopen().list()
    assert (found.state, "daemon stopped" in found.reason) == ("failed", True)
    assert os.listdir(store.directory(record.id)) == ["capture.json"]
    assert sorted(os.listdir(notes.parent)) == [record.id, "notes"]


def test_a_capture_that_was_removed_by_hand_is_not_listed(store, reopen):
    for number in (1, 2):
        add(store, capture(number))
    shutil.rmtree(store.directory(capture(2).id))
    assert (store.list(limit=1), store.get("0002")) == ([capture(1)], None)
    assert numbers(reopen()) == [1]


def test_a_damaged_record_is_listed_as_failed_and_keeps_its_files(store, reopen):
    directory = store.directory(add(store, capture(1), size=5).id)
    (directory / "capture.json").write_bytes(b'{"id": "\xff')
    [found] = reopen().list()
    assert (found.state, "is damaged" in found.reason) == ("failed", True)
    assert (directory / "trace").read_bytes() == b"xxxxx"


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
    fill(small_disk)
    store = reopen()
    assert [record.state for record in store.list()] == ["failed", "done", "done"]
    store.prune(100_000, DAY, 1, NOW)
    add(store, capture(4), size=50_000)
    assert numbers(store) == [4, 3, 2]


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
