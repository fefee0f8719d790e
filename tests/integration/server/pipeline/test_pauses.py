import contextlib

import pytest
from langgraph.errors import GraphInterrupt

import shadowloop as sl
from tests.support import otlp
from tests.support.chats import calls, says, user
from tests.support.playback import completion

CALLS = "SELECT step, arguments->>'order_id', result, failed, executed FROM tool_calls ORDER BY 2"


@sl.tool
def refund(order_id):
    if order_id not in APPROVED:
        raise GraphInterrupt
    return "refunded"


APPROVED = set()


@pytest.fixture(autouse=True)
def _nothing_approved():
    APPROVED.clear()


def ask(reply):
    sl.model(lambda model, messages: completion(reply))(model="m", messages=[user("Refund A17")])


def pause():
    ask(calls(("refund", {"order_id": "A17"})))
    refund("A17")


def resume(order_id="A17"):
    APPROVED.add(order_id)
    refund(order_id)
    ask(says("Done."))


def run(work, version="v1"):
    @sl.agent(name="support", version=version)
    def handle():
        sl.annotate(conversation="c1")
        work()

    with contextlib.suppress(GraphInterrupt):
        handle()


def test_a_call_paused_twice_and_resumed_by_a_later_release_is_one_call(recording):
    run(pause)
    assert recording.rows(CALLS) == [(1, "A17", None, False, False)]

    run(lambda: refund("A17"))
    run(resume, version="v2")

    assert recording.rows(CALLS) == [(1, "A17", "refunded", False, True)]
    assert recording.rows("SELECT status, tool_calls FROM runs ORDER BY started_at") == [
        ("paused", 1),
        ("paused", 0),
        ("ok", 0),
    ]


def test_a_call_resumed_within_its_run_is_one_call(recording):
    def wait_and_resume():
        with contextlib.suppress(GraphInterrupt):
            pause()
        resume()

    run(wait_and_resume)

    assert recording.rows(CALLS) == [(1, "A17", "refunded", False, True)]


def test_a_later_call_with_other_arguments_is_another_call(recording):
    run(pause)
    run(lambda: resume("B2"))

    assert recording.rows(CALLS) == [
        (1, "A17", None, False, False),
        (None, "B2", "refunded", False, True),
    ]


def test_a_call_that_the_conversation_left_behind_is_not_resumed(recording):
    run(pause)
    run(lambda: ask(says("As you wish.")))
    run(resume)

    assert sorted(recording.rows("SELECT executed FROM tool_calls")) == [(False,), (True,)]


def test_the_resumed_span_may_come_before_the_paused_one(workspace):
    root, tool = otlp.agent(conversation="c1"), otlp.tool("refund", {"order_id": "A17"})
    done = tool | {"gen_ai.tool.call.result": "refunded"}
    workspace.add_spans(
        otlp.span(1, 0, 10, 12, root, trace="cd" * 16),
        otlp.span(2, 1, 10, 11, done, trace="cd" * 16),
    )
    assert len(workspace.rows(CALLS)) == 1

    paused = tool | {"error.type": "langgraph.errors.GraphInterrupt"}
    workspace.add_spans(otlp.span(1, 0, 0, 2, root), otlp.span(2, 1, 0, 1, paused))

    assert workspace.rows(CALLS) == [(None, "A17", "refunded", False, True)]
