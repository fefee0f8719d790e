from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.shadowing.queue import dispatcher
from shadowloop.server.shadowing.queue.consumer import OffsetTracker


@given(st.permutations(range(8)))
def test_an_offset_passes_only_what_is_finished(order):
    tracker = OffsetTracker()
    issued = [tracker.issue(0, offset) for offset in range(8)]
    for done, offset in enumerate(order, start=1):
        issued[offset].is_open = False
        assert tracker.offsets() == {0: min(order[done:], default=8)}


def test_the_work_of_a_partition_that_moved_is_dropped_and_not_committed():
    tracker = OffsetTracker()
    moved, kept = tracker.issue(0, 5), tracker.issue(1, 7)
    tracker.keep_only({1, 2})
    assert (moved.is_open, kept.is_open, tracker.offsets()) == (False, True, {1: 7})


def test_a_run_is_sent_again_ever_more_rarely_while_it_is_pending():
    schedule, runs, sent_at = dispatcher.DispatchSchedule(), [{"run_id": "a"}], []
    for now_s in range(2200):
        due = schedule.due(runs, now_s)
        schedule.mark_sent(due, now_s)
        sent_at += [now_s] * len(due)
    assert sent_at[:6] == [0, 15, 45, 105, 165, 225]


def test_a_backlog_waits_in_the_store_until_there_is_room(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_OUTSTANDING_RUNS", 2)
    schedule, runs = dispatcher.DispatchSchedule(), [{"run_id": name} for name in "abcd"]
    schedule.mark_sent(schedule.due(runs, 0), 0)
    assert schedule.due(runs, 1) == []

    schedule.keep_only(runs[1:])
    assert schedule.due(runs[1:], 1) == [{"run_id": "c"}]
