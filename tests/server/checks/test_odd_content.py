"""Whatever a model writes is a finding at worst, and never stops the store."""

from shadowloop.rules.assertions.preconditions import ConfirmationAssertion
from tests.support.chats import result, says, transcript, user

RULES = """
[agents.support.assertions]
order = {first = "get_order", then = "refund", same = "order_id"}
confirmation = {tools = "refund", mentions = "order_id"}
promise = {of = "refund", needs = "get_order"}
"""
SCHEMA = {"type": "object", "additionalProperties": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
VALUES = ["[" * 300 + "]" * 300, "[" * 1000 + "]" * 1000, "9" * 5000, "1e999", "NaN", '"\\ud800"']
ARGUMENTS = [*(f'{{"order_id": {value}}}' for value in VALUES), '{"\\ud800": 1}', "[]", "{", ""]


def test_odd_arguments_are_judged_like_any_others(workspace, caplog):
    def refunding(arguments):
        call = {
            "id": "a",
            "type": "function",
            "function": {"name": "refund", "arguments": arguments},
        }
        decision = {"role": "assistant", "tool_calls": [call]}
        asked = user("Help"), says("Refund it?"), user("yes")
        messages = [*asked, decision, result(arguments, "a"), says(f"Refunded {arguments}")]
        return {"agent": "support", "tools": TOOLS, "messages": messages}

    workspace.configure(RULES)
    workspace.add_transcripts(*map(refunding, ARGUMENTS))

    assert workspace.value("SELECT count(*) FROM findings WHERE rule = 'order'") == len(ARGUMENTS)
    assert not caplog.records


def test_an_assertion_that_fails_is_logged_and_the_others_go_on(workspace, caplog, monkeypatch):
    monkeypatch.setattr(ConfirmationAssertion, "observe", None)
    workspace.configure(RULES)
    workspace.add_transcripts(transcript(("refund", {"order_id": 1}), agent="support"))

    assert workspace.rows("SELECT rule FROM findings") == [("order",)]
    assert caplog.messages == ["ConfirmationAssertion failed, and skips the rest of a conversation"]
