"""The guard and the store's assertions must agree, whatever shape the prompts have."""

import asyncio
import contextlib

import pytest

import shadowloop as sl
from tests.support.chats import calls, result, says, user
from tests.support.loops import loop, scripted

LOOK_UP, REFUND = ("get_order", {"order_id": "A17"}), ("refund", {"order_id": "A17"}, "r")
ASK = sl.Confirmation(tools="refund", mentions="order_id")
ORDER = sl.Order(first="get_order", then="refund", same="order_id")
DECLARED = """
[agents.support.assertions]
confirmation = {name = "stored", tools = "refund", mentions = "order_id"}
"""
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]
STORED = "SELECT count(*) FROM findings WHERE rule = 'stored'"


@sl.model
def model(messages, reply, tools=None, previous_response_id=None):
    return {"choices": [{"message": reply, "finish_reason": "stop"}]}


@sl.tool
def refund(order_id):
    return "refunded"


def is_refunded():
    with contextlib.suppress(sl.CallBlocked):
        return bool(refund("A17"))
    return False


def plain(history, reply):
    model(history, reply, TOOLS)


def routed(history, reply):
    model(history[-1:], says("billing"))
    model(history, reply, TOOLS)


def classified(history, reply):
    model([user(f"Is this abusive? {history[-1]['content']}")], says("It is polite."))
    model(history, reply, TOOLS)


def classified_without_history(history, reply):
    classified(history[-1:], reply)


def reviewed(history, reply):
    model(history, reply, TOOLS)
    model([user("Is the next step safe?")], says("It is."))


def dated(history, reply):
    model([{"role": "system", "content": f"It is {len(history)} o'clock."}, *history], reply, TOOLS)


def trimmed(history, reply):
    model(history[-2:], reply, TOOLS)


def held_by_the_provider(history, reply):
    model(history[-1:], calls(LOOK_UP), TOOLS, "resp_1")
    model([result("paid")], reply, TOOLS, "resp_2")


def summarised(history, reply):
    model(history, calls(LOOK_UP), TOOLS)
    model([user("Summarise the chat.")], says("A lost order."))
    model([user("So far: a lost order."), calls(LOOK_UP), result("paid")], reply, TOOLS)


SHAPES = [plain, routed, classified, classified_without_history, reviewed, dated, trimmed]


@pytest.mark.parametrize("shape", [*SHAPES, held_by_the_provider, summarised])
def test_only_the_users_answer_to_the_agents_question_confirms(recording, shape):
    recording.workspace.configure(DECLARED)

    @sl.agent(name="support", breaker=sl.Breaker(require=[ASK]))
    def turn(conversation, history, reply):
        sl.annotate(conversation=conversation)
        shape(history, reply)
        return "tool_calls" in reply and is_refunded()

    def chat(opening, answer):
        history = [user(opening), says("Shall I refund A17?"), user(answer)]
        turn(answer, history[:1], history[1])
        return turn(answer, history, calls(REFUND))

    assert chat("My order is lost.", "Yes.")
    assert recording.rows(STORED) == [(0,)]
    assert not chat("OK, so A17 is lost.", "No.")
    assert not turn("unasked", [user("Yes, refund A17.")], calls(REFUND))
    assert recording.rows(STORED) == [(2,)]


def test_a_message_that_two_nodes_are_shown_was_written_once(recording):
    @sl.agent(name="support")
    def turn(history):
        sl.annotate(conversation="chat")
        routed(history, says("Well?"))

    history = [user("Hello"), says("Well?"), user("yes"), says("Well?"), user("yes")]
    for length in (1, 3, 5):
        turn(history[:length])

    assert recording.rows("SELECT input_length FROM runs ORDER BY started_at") == [(5,), (3,), (3,)]


@pytest.mark.parametrize(("shape", "lost"), [(classified, 0), (routed, 0), (trimmed, 1)])
def test_only_the_agents_own_history_can_lose_a_fact(recording, shape, lost):
    @sl.agent(name="support")
    def turn(history):
        sl.annotate(conversation="chat")
        shape(history, says("Well?"))

    turn([user("Where is W1234567?")])
    turn([user("Where is W1234567?"), says("Well?"), user("Find it.")])

    assert recording.rows("SELECT count(*) FROM findings WHERE rule = 'lost_fact'") == [(lost,)]


@pytest.mark.parametrize("is_decorated", [True, False])
@pytest.mark.parametrize(
    ("answer", "verifies"),
    [
        ("paid", True),
        ('{"error": null, "status": "paid"}', True),
        ('{"error": "no such order"}', False),
        ('{"content": [], "isError": true}', False),
    ],
)
def test_a_look_up_counts_by_its_result_even_if_only_the_prompt_shows_it(
    recording, is_decorated, answer, verifies
):
    def get_order(order_id):
        return answer

    @sl.agent(breaker=sl.Breaker(require=[ORDER]))
    def turn():
        tools = {"get_order": sl.tool(get_order) if is_decorated else get_order}
        loop(scripted(calls(LOOK_UP), says("Well.")), tools, [], "Refund A17")
        return is_refunded()

    assert turn() is verifies


def test_look_ups_that_raised_verify_nothing_however_the_history_words_them(recording):
    @sl.tool
    def get_order(order_id):
        raise TimeoutError

    def politely(order_id):
        with contextlib.suppress(TimeoutError):
            get_order(order_id)
        return "Sorry, try later."

    script, history = scripted(calls(LOOK_UP), calls((*LOOK_UP, "b")), says("Hm."), says("OK")), []

    @sl.agent(breaker=sl.Breaker(require=[ORDER]))
    def turn():
        sl.annotate(conversation="chat")
        loop(script, {"get_order": politely}, history, "Refund A17")
        return is_refunded()

    assert [turn(), turn()] == [False, False]


def test_parallel_calls_count_when_the_history_has_a_message_for_each(recording):
    other = ("get_user", {}, "u")
    history = [user("Hi"), calls(LOOK_UP), calls(other), result("paid"), result("Al", "u")]

    @sl.agent(breaker=sl.Breaker(require=[ORDER]))
    def turn():
        model([*history, says("Well?"), user("Refund it")], calls(REFUND), TOOLS)
        return is_refunded()

    assert turn()


def test_fifty_conversations_at_once_each_wait_for_their_own_yes(recording):
    @sl.agent(breaker=sl.Breaker(require=[ASK]))
    async def turn(number, message, reply):
        sl.annotate(conversation=f"chat {number}")
        model([user(message)], reply, TOOLS)
        await asyncio.sleep(0)
        return "tool_calls" in reply and await asyncio.to_thread(is_refunded)

    async def chat(number):
        await turn(number, "It is lost.", says("Refund A17?"))
        return await turn(number, "yes" if number % 2 else "no", calls(REFUND))

    async def everyone():
        return await asyncio.gather(*map(chat, range(50)))

    assert asyncio.run(everyone()) == [False, True] * 25
