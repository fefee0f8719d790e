"""Replies, with a real shadow, its default control and a real judge."""

import json

import pytest

from shadowloop.server.gate.query import read_gate
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, transcript
from tests.support.model_server import ModelServer, Raw
from tests.support.shadowed import READ, WRITE, Answer, Turn, add_conversations, agreed

GATE = """
[agents.support.gate]
evidence = "replies"
promote_below = 0.3
reject_above = 0.3
max_handoff_change = false
max_added_failures = false
max_added_trips = false
max_added_assertion_failures = false
max_latency_ratio = false
"""
SAME, DIFFERENT = (
    says(json.dumps({"reason": "Why.", "verdict": word})) for word in ("same", "different")
)


@pytest.mark.parametrize(
    ("reply", "judged", "verdict", "unjudged"),
    [
        (says("finished"), SAME, "promote", 0),
        (says("go away"), DIFFERENT, "reject", 0),
        (says("go away"), Raw(400), "hold", 30),
        (calls(READ), SAME, "reject", 0),
    ],
    ids=["same", "different", "judge fails", "never replies"],
)
def test_only_a_verdict_is_agreement(workspace, models, reply, judged, verdict, unjudged):
    replies = {"m": reply, "gpt-4o": says("done")}
    models.answer = lambda body: replies[body["model"]] if body["messages"][1:] else calls(WRITE)
    with ModelServer() as judge:
        judge.answer = lambda body: judged
        workspace.configure(
            f'[agents.support]\nread_tools = ["get_*"]\n{GATE}'
            f'[agents.support.candidates.v2]\nmodel = "m"\nbase_url = "{models.url}"\n'
            f'[agents.support.judge]\nmodel = "j"\nbase_url = "{judge.url}"\n'
        )
        workspace.add_transcripts(*(transcript(WRITE, case=n, model="gpt-4o") for n in range(30)))
        backfill(workspace.warehouse, "support", "v2")
    gate_result = read_gate(workspace.warehouse, "support", "v2")

    assert (gate_result.verdict, gate_result.conversations.unjudged_replies) == (verdict, unjudged)
    assert ("no judge has said" in gate_result.reasons[0]) == bool(unjudged)


def test_in_run_mode_a_verdict_is_owed_only_where_the_reference_replied(workspace):
    workspace.configure(GATE)
    says_more = Answer((WRITE,), text="All finished.")
    reworded = Turn((), Answer(text="All finished."))
    add_conversations(workspace, [[agreed(WRITE), reworded], [Turn((WRITE,), says_more)]])
    counts = read_gate(workspace.warehouse, "support", "v2", now_s=2e9).conversations

    assert (counts.settled, counts.evidence, counts.unjudged_replies) == (2, 1, 1)
