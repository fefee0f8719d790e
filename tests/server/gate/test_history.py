"""A candidate's history has each change once."""

from datetime import UTC, datetime

from shadowloop.server.analytics.history import History
from shadowloop.server.gate.results import GateResult, GateTarget
from shadowloop.server.gate.rollout.recorder import HistoryRecorder, with_verdict

MINI = '[agents.support.candidates.mini]\nmodel = "mini"\n'


def test_a_verdict_is_recorded_when_it_changes():
    history, target = History("a", "b"), GateTarget(agent="a", candidate="b")
    for number, verdict in enumerate(["hold", "hold", "promote", "promote", "hold", "reject"]):
        result = GateResult(verdict=verdict, reasons=[f"Reason {number}."], subject=target)
        history = with_verdict(history, result, datetime.now(UTC))
    assert [(entry.verdict, entry.reason) for entry in history.entries] == [
        ("hold", "Reason 0."),
        ("promote", "Reason 2."),
        ("hold", "Reason 4."),
        ("reject", "Reason 5."),
    ]


def test_each_new_recorder_goes_on_from_the_store(workspace):
    lock = workspace.store.lock("history")
    budget, prompt = "budget_usd_per_day = 5\n", "parameters = {temperature = 0}\n"
    for text in (MINI, MINI, MINI + budget, MINI + prompt, "", ""):
        workspace.configure(text)
        with lock.acquire():
            HistoryRecorder(workspace.store, lock).record(workspace.warehouse)
    rows = workspace.rows(
        "SELECT event, verdict, reason FROM candidate_history ORDER BY changed_at"
    )
    events = [verdict or event for event, verdict, _ in rows]
    assert events == ["added", "hold", "redefined", "hold", "removed"]
    assert rows[2][2] == "An edit of parameters started a new test."
