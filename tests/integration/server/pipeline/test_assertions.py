"""Assertions across a conversation's runs, on shadows, and written in Python."""

import json

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Text
from shadowloop.server.normalize.spans import MessageHistory
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, result, says, transcript, user
from tests.support.loops import loop, scripted

RULES = """
[[agents.support.assertions.order]]
first = "get_order"
then = "refund"
same = "order_id"
[[agents.support.assertions.confirmation]]
tools = "refund"
"""
LOOK_UP, REFUND = ("get_order", {"order_id": "A1"}), ("refund", {"order_id": "A1"})
TOOLS = {
    "get_order": sl.tool(lambda order_id: "paid", name="get_order", effect="read"),
    "refund": sl.tool(lambda order_id: "refunded", name="refund"),
}
BROKEN = """
SELECT source, step, rule FROM findings JOIN runs USING (run_id)
WHERE rule IN ('order', 'confirmation') ORDER BY ALL
"""


def chat(first_turn, answer, *, conversation, keeps_history):
    model = scripted(*first_turn, says("Refund A1?"), calls((*REFUND, "r")), says("Bye."))
    history = []

    @sl.agent(name="support", version="v1")
    def turn(message):
        sl.annotate(conversation=conversation)
        loop(model, TOOLS, history if keeps_history else [], message)

    turn("My order A1 is lost.")
    turn(answer)


@pytest.mark.parametrize(
    ("conversation", "keeps_history"), [("c", False), (None, True), ("c", True)]
)
def test_an_earlier_turn_counts_whether_its_run_or_the_prompt_shows_it(
    recording, conversation, keeps_history
):
    recording.workspace.configure(RULES)
    chat([calls(LOOK_UP)], "yes", conversation=conversation, keeps_history=keeps_history)
    assert recording.rows(BROKEN) == []
    assert recording.rows("SELECT input_length FROM runs ORDER BY started_at") == [(20,), (3,)]

    chat([], "no", conversation=conversation and "d", keeps_history=keeps_history)
    assert recording.rows(BROKEN) == [("live", 1, "confirmation"), ("live", 1, "order")]


def test_a_finding_is_withdrawn_when_the_earlier_turn_arrives_late(recording):
    recording.workspace.configure(RULES)
    chat([calls(LOOK_UP)], "yes", conversation="c", keeps_history=False)
    spans = recording.spans()
    late = [span for span in spans if span.context.trace_id == spans[0].context.trace_id]
    recording.exporter.clear()
    recording.exporter.export([span for span in spans if span not in late])
    assert len(recording.rows(BROKEN)) == 2

    recording.exporter.export(late)

    assert recording.rows(BROKEN) == []


def test_a_step_mode_candidate_is_judged_in_the_references_place(workspace, models):
    candidate = f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    workspace.configure(RULES + candidate)
    both = calls(LOOK_UP, REFUND), result("paid"), result("refunded", "call_1")
    messages = [user("A1 is lost"), says("Refund A1?"), user("yes"), *both, says("Bye.")]
    workspace.add_transcripts(transcript(LOOK_UP, REFUND, messages=messages))
    by_length = {1: calls(REFUND), 3: calls(LOOK_UP, REFUND), 6: says("Bye.")}
    models.answer = lambda body: by_length[len(body["messages"])]

    backfill(workspace.warehouse, "support", "mini")

    assert workspace.rows(BROKEN) == [("shadow", 1, "confirmation"), ("shadow", 1, "order")]


AGENT = """
import json, openai, shadowloop as sl
chat = sl.model(openai.OpenAI().chat.completions.create)
tools = {
    "get_order": sl.tool(lambda order_id: "paid", name="get_order", effect="read"),
    "refund": sl.tool(lambda order_id: "refunded", name="refund"),
}

def talk(turn):
    history = [{"role": "user", "content": turn.message}]
    while (reply := chat(model="m", messages=history).choices[0].message).tool_calls:
        [call] = reply.tool_calls
        try:
            answer = tools[call.function.name](**json.loads(call.function.arguments))
        except sl.CallBlocked as blocked:
            answer = str(blocked)
        history += [reply, {"role": "tool", "tool_call_id": call.id, "content": answer}]
    return reply.content

rule = sl.Order(first="get_order", then="refund")
guarded = sl.agent(talk, breaker=sl.Breaker(require=[rule]))
"""


@pytest.mark.parametrize(("entry", "refund_failed"), [("talk", False), ("guarded", True)])
def test_a_run_mode_candidate_is_judged_and_its_own_rules_block(run_mode, entry, refund_failed):
    agent = run_mode.load("clerk", AGENT)
    run_mode.models.answer_in_turn(calls(LOOK_UP), calls(REFUND), says("Bye."))
    sl.agent(agent.talk, name="support", version="v1")(sl.Turn(message="Refund A1"))
    run_mode.models.answer_in_turn(calls(REFUND), says("Bye."))

    run_mode.shadow(
        f"clerk:{entry}", agent='assertions.order = {first = "get_order", then = "refund"}'
    )

    assert run_mode.rows(BROKEN) == [("shadow", 1, "order")]
    assert run_mode.shadow_calls("tool, failed") == [("refund", refund_failed)]


ROUTED = """
import openai, shadowloop as sl
chat = sl.model(openai.OpenAI().chat.completions.create)
cancel = sl.tool(lambda: "ok", name="cancel_order")
TOOLS = [{"type": "function", "function": {"name": "cancel_order", "parameters": {}}}]

def talk(turn):
    chat(model="m", messages=[{"role": "user", "content": f"Which desk? {turn.message}"}])
    rules = {"role": "system", "content": "Our returns form is RF12345."}
    asked = [rules, {"role": "user", "content": turn.message}]
    return chat(model="m", messages=asked, tools=TOOLS).choices[0].message.content
"""


def test_a_run_mode_candidate_that_says_the_same_gets_the_same_findings(run_mode):
    agent = run_mode.load("routed", ROUTED)
    script = says("orders"), says("I have cancelled your order. Use form RF12345.")
    run_mode.models.answer_in_turn(*script)
    sl.agent(agent.talk, name="support", version="v1")(sl.Turn(message="Cancel my order"))
    run_mode.models.answer_in_turn(*script)

    run_mode.shadow("routed:talk")

    found = "SELECT source, step, rule FROM findings JOIN runs USING (run_id) ORDER BY ALL"
    assert run_mode.rows(found) == [("live", 2, "false_success"), ("shadow", 2, "false_success")]


def test_instructions_that_change_at_every_step_count_towards_the_memory_held():
    history, instructions = MessageHistory(), [Message("system", (Text("rule " * 800),))]
    changed = [Message("system", (Text("law " * 1000),))]

    added = [
        history.context(prompt, None).added_tokens for prompt in [instructions] * 2 + [changed]
    ]

    assert [tokens >= 1000 for tokens in added] == [True, False, True]


OWN = """
def small_refunds(run):
    for call in run.calls:
        if call.tool == "refund" and call.arguments["amount"] > 500:
            yield call, f"a refund of {call.arguments['amount']}"

def says_goodbye(run):
    assert "bye" in run.replies[-1].text

def is_brief(run):
    return len(run.events) < 3

def mistaken(run):
    return run.labels["tenant"] == "acme"
"""


def test_assertions_in_python_yield_assert_or_return_and_a_crash_is_no_pass(workspace):
    (workspace.folder / "checks.py").write_text(OWN)
    names = [f"checks:{name}" for name in ("small_refunds", "says_goodbye", "is_brief", "mistaken")]
    settings = f"[agents.support.assertions]\npython = {names}"
    workspace.configure(settings)
    workspace.add_transcripts(transcript(("refund", {"amount": 5}), ("refund", {"amount": 900})))
    query = (
        "SELECT rule, step, detail, evidence->>'tool' FROM findings WHERE is_assertion ORDER BY 1"
    )

    assert workspace.rows(query) == [
        ("is_brief", None, "is_brief does not hold", None),
        ("mistaken", None, "the assertion itself raised KeyError: 'tenant'", None),
        ("says_goodbye", None, 'assert "bye" in run.replies[-1].text', None),
        ("small_refunds", 2, "a refund of 900", "refund"),
    ]

    (workspace.folder / "checks.py").write_text(OWN.replace("500", "1000"))
    workspace.configure(settings)
    assert "small_refunds" not in json.dumps(workspace.rows(query))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def check(): pass", r"must take \(run\)"),
        ("async def check(run): pass", "is not a plain function"),
        ("", "cannot be loaded: AttributeError"),
    ],
)
def test_a_function_that_cannot_be_an_assertion_is_refused(workspace, source, message):
    (workspace.folder / "checks.py").write_text(source)
    with pytest.raises(InputError, match=message):
        workspace.configure('[agents.support.assertions]\npython = "checks:check"')
