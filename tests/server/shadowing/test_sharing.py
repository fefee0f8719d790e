from shadowloop.server.shadowing.queue import dispatcher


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
