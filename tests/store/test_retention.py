import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from store.examples import DAY, NOW, UNLIMITED, add, capture, numbers

from underrun.errors import UnderrunError
from underrun.store.retention import DiskUse, select_removals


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
    holdings = [DiskUse(str(at), owner, at, *rest) for at, (owner, *rest) in enumerate(rows)]
    limits = {"max_size_bytes": 100, "owner_bytes": 50, "administrators": ()}
    doomed = select_removals(holdings, now=1000, expired_before=0, **limits)
    kept = [holding for holding in holdings if holding.id not in doomed]
    finished = [holding for holding in kept if not holding.recording]
    assert all(holding in kept for holding in holdings if holding.recording)
    assert finished[-1:] == [holding for holding in holdings if not holding.recording][-1:]
    assert sum(holding.size_bytes for holding in finished[:-1]) <= 100
    for owner in "abc":
        sizes = [holding.size_bytes for holding in finished if holding.owner == owner]
        assert sum(sizes) <= 50 or len(sizes) == 1
    assert select_removals(kept, now=1000, expired_before=0, **limits) == {}


def test_each_removal_is_logged_with_the_limit_that_caused_it(store, caplog):
    caplog.set_level("INFO")
    add(store, capture(1, age_s=2 * DAY))
    for number, owner in enumerate(["uid:70001"] * 2 + ["uid:0"] * 3, start=2):
        add(store, capture(number, owner), size=10_000)
    store.prune(35_000, DAY, 0.5, NOW)
    assert [re.findall(r"-(\d{4}) of .* retention\.(\w+)", line) for line in caplog.messages] == [
        [("0001", "max_age")],
        [("0002", "owner_share")],
        [("0004", "max_size")],
    ]


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("state", ["done", "recording"])
def test_a_capture_that_was_moved_out_and_linked_is_left_alone(
    store, reopen, tmp_path, state, while_open
):
    link = store.directory(add(store, capture(1, state=state, age_s=2 * DAY), size=5).id)
    add(store, capture(2))
    archive = link.rename(tmp_path / "archive")
    (archive / ".download.partial").write_text("somebody else's")
    link.symlink_to(archive)
    before = {path: path.read_bytes() for path in archive.iterdir()}
    store = store if while_open else reopen()
    store.prune(UNLIMITED, DAY, 1, NOW)
    assert {path: path.read_bytes() for path in archive.iterdir()} == before
    assert link.is_symlink()
    store.close()
    assert numbers(reopen()) == [2]


def test_a_link_among_a_captures_files_is_not_served_and_goes_alone(store, tmp_path):
    old = add(store, capture(1, age_s=2 * DAY))
    add(store, capture(2))
    (outside := tmp_path / "outside").write_text("kept")
    (store.directory(old.id) / "linked").symlink_to(outside)
    with pytest.raises(UnderrunError, match="is a link"):
        store.file(old.id, "linked")
    assert store.prune(UNLIMITED, DAY, 1, NOW) == [old.id]
    assert outside.read_text() == "kept"
