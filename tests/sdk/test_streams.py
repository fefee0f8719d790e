import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from opentelemetry import trace

import shadowloop as sl
from tests.support.chats import calls, says, usage, user
from tests.support.loops import scripted

ASKED = {"model": "gpt-4o", "messages": [user("hi")]}


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    """OpenTelemetry logs, and does not raise, when a context is detached in the wrong place."""
    yield
    assert [record.message for record in caplog.get_records("call")] == []


def reply_text(span):
    [message] = json.loads(span.attributes["gen_ai.output.messages"])
    return "".join(part["content"] for part in message["parts"])


def counting_agent():
    chat = scripted(says("x"))

    @sl.agent
    def count():
        for number in range(5):
            with sl.step():
                chat([user("next")])
                yield number

    return count


def test_a_generator_left_early_ends_once_with_what_it_did(recording):
    for number in counting_agent()():
        assert not trace.get_current_span().is_recording()  # its span stays out of the consumer
        if number == 1:
            break

    assert len(recording.spans("invoke_agent")) == 1
    assert recording.rows("SELECT steps, status, complete FROM runs") == [(2, "cancelled", True)]


def test_a_generator_can_be_resumed_in_other_threads(recording):
    numbers = counting_agent()()
    taken = []
    for _ in range(6):
        with ThreadPoolExecutor(1) as pool:
            taken.append(pool.submit(next, numbers, "end").result())

    assert taken == [0, 1, 2, 3, 4, "end"]
    assert recording.rows("SELECT steps, status FROM runs") == [(5, "ok")]


def test_send_throw_and_the_return_value_pass_through(recording):
    @sl.agent
    def talk():
        heard = yield "first"
        try:
            yield heard
        except ValueError:
            yield "caught"
        return "last"

    talking = talk()
    assert [next(talking), talking.send("echo"), talking.throw(ValueError())] == [
        "first",
        "echo",
        "caught",
    ]
    with pytest.raises(StopIteration, match="last"):
        next(talking)
    assert recording.rows("SELECT status FROM runs") == [("ok",)]


@pytest.mark.parametrize("closed", [True, False])
def test_an_async_generator_resumed_in_other_tasks_and_left_early(recording, closed):
    chat = scripted(says("x"))

    @sl.agent
    async def count():
        for number in range(5):
            with sl.step():
                chat([user("next")])
                yield number

    async def main():
        numbers = count()
        taken = [await asyncio.ensure_future(anext(numbers)) for _ in range(3)]
        if closed:
            await numbers.aclose()
        return taken

    assert asyncio.run(main()) == [0, 1, 2]
    assert recording.rows("SELECT steps, status, complete FROM runs") == [(3, "cancelled", True)]


def test_a_generator_tool_records_what_it_produced(recording):
    @sl.tool
    def pages():
        yield from ("a", "b", "c")

    sl.agent(lambda: next(pages()))()

    assert recording.rows("SELECT result, failed FROM tool_calls") == [('["a"]', None)]


def test_a_streamed_reply_is_neither_changed_nor_buffered(recording, models):
    first_chunk_read = threading.Event()
    waits = []
    models.after_event = lambda: waits.append(first_chunk_read.wait(20))
    models.answer = lambda body: says("hello world", usage=usage(12, 3))
    create = models.openai().chat.completions.create

    @sl.agent
    def handle():
        stream = sl.model(create)(**ASKED, stream=True)
        assert isinstance(stream, openai.Stream)
        assert stream.response.status_code == 200
        first = next(stream)
        first_chunk_read.set()
        return [first, *stream]

    assert handle() == list(create(**ASKED, stream=True))
    assert all(waits)
    assert reply_text(recording.spans("chat")[0]) == "hello world"
    assert recording.rows(
        "SELECT context_tokens, output_tokens, finish_reason, first_chunk_s BETWEEN 0 AND model_s FROM steps"
    ) == [(12, 3, "stop", True)]


def test_a_run_lasts_until_the_stream_that_it_returned_is_closed(recording, models):
    models.answer = lambda body: says("hello world")
    chat = sl.model(models.openai().chat.completions.create)
    stream = sl.agent(lambda: chat(**ASKED, stream=True))()

    with stream:
        next(stream)
        assert recording.spans() == []

    assert reply_text(recording.spans("chat")[0]) == "hell"
    assert recording.rows("SELECT status, steps, complete FROM runs") == [("cancelled", 1, True)]


def test_a_stream_that_is_dropped_unread_still_ends_its_run(recording, models):
    chat = sl.model(models.openai().chat.completions.create)
    sl.agent(lambda: chat(**ASKED, stream=True))()
    gc.collect()

    assert recording.rows("SELECT status, steps FROM runs") == [("cancelled", 1)]


def test_a_tool_that_starts_before_the_stream_ends_is_matched_to_its_request(recording, models):
    models.answer = lambda body: calls(("refund", {"amount": 5}, "call_9"))
    chat = sl.model(models.openai().chat.completions.create)
    refund = sl.tool(lambda amount, database: "ok", name="refund")

    @sl.agent
    def handle():
        for chunk in chat(**ASKED, stream=True):
            if chunk.choices and chunk.choices[0].finish_reason:
                refund(5, database="secret")

    handle()

    assert recording.spans("execute_tool")[0].attributes["gen_ai.tool.call.id"] == "call_9"
    assert recording.rows("SELECT arguments, result FROM tool_calls") == [('{"amount": 5}', "ok")]


def drain(result):
    if isinstance(result, openai.types.chat.ChatCompletion | anthropic.types.Message):
        return
    with result as stream:
        list(stream)


async def drain_async(result):
    result = await result if asyncio.iscoroutine(result) else result
    if not isinstance(result, openai.types.chat.ChatCompletion | anthropic.types.Message):
        async with result as stream:
            _ = [event async for event in stream]


@pytest.mark.parametrize("how", ["whole", "stream=True", "helper"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("library", ["openai", "anthropic"])
def test_every_way_of_calling_either_client_gives_the_same_step(
    recording, models, library, is_async, how
):
    if library == "openai":
        api = models.openai(openai.AsyncOpenAI if is_async else openai.OpenAI).chat.completions
        used = {**usage(1005, 7), "prompt_tokens_details": {"cached_tokens": 1000}}
    else:
        api = models.anthropic(
            anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        ).messages
        used = {"input_tokens": 5, "cache_read_input_tokens": 1000, "output_tokens": 7}
    chosen = calls(("get_order", {"order_id": "A17"}), ("refund", {"amount": 5}), usage=used)
    models.answer = lambda body: {**chosen, "content": "One moment."}
    chat = sl.model(api.stream if how == "helper" else api.create)
    asked = {**ASKED, "max_tokens": 50, **({"stream": True} if how == "stream=True" else {})}

    if is_async:
        asyncio.run(sl.agent(lambda: drain_async(chat(**asked)))())
    else:
        sl.agent(lambda: drain(chat(**asked)))()

    assert recording.spans("chat")[0].attributes["gen_ai.provider.name"] == library
    assert recording.rows(
        "SELECT context_tokens, cached_tokens, output_tokens, first_chunk_s IS NULL, error FROM steps"
    ) == [(1005, 1000, 7, how == "whole", None)]
    chosen_calls = recording.rows("SELECT tool, arguments FROM tool_calls ORDER BY position")
    assert [(tool, json.loads(arguments)) for tool, arguments in chosen_calls] == [
        ("get_order", {"order_id": "A17"}),
        ("refund", {"amount": 5}),
    ]


def test_tools_run_while_later_requests_still_stream_get_their_own_arguments(recording, models):
    models.answer = lambda body: calls(*[("get", {"n": n}) for n in range(7)])
    chat = sl.model(models.openai().chat.completions.create)
    get = sl.tool(lambda n: str(n), name="get")

    @sl.agent(breaker=sl.Breaker())
    def handle():
        for chunk in chat(**ASKED, stream=True):
            for call in (chunk.choices[0].delta.tool_calls or ()) if chunk.choices else ():
                if call.id and call.index:
                    get(call.index - 1)
        get(6)

    handle()

    assert recording.rows("SELECT arguments->>'n', result FROM tool_calls ORDER BY position") == [
        (str(n), str(n)) for n in range(7)
    ]


def test_a_stream_that_can_be_read_both_ways_still_can(recording):
    class GatewayStream:
        def __init__(self):
            self.pieces = ["a", "b"]

        def __iter__(self):
            return self

        __aiter__ = __iter__

        def __next__(self):
            if not self.pieces:
                raise StopIteration
            return self.pieces.pop(0)

        async def __anext__(self):
            if not self.pieces:
                raise StopAsyncIteration
            return self.pieces.pop(0)

    chat = sl.model(lambda messages: GatewayStream())

    @sl.agent
    async def handle():
        return list(chat([user("x")])), [piece async for piece in chat([user("x")])]

    assert asyncio.run(handle()) == (["a", "b"], ["a", "b"])
    assert [reply_text(span) for span in recording.spans("chat")] == ["ab", "ab"]


def test_an_abandoned_async_generator_is_cleaned_up_once_at_shutdown(recording):
    kept, cleaned = [], []

    @sl.agent
    async def talk():
        try:
            yield "first"
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async def main():
        kept.append(talk())
        await anext(kept[0])

    asyncio.run(main())

    assert cleaned == [True]
    assert recording.rows("SELECT status FROM runs") == [("cancelled",)]


@pytest.mark.filterwarnings("error")
def test_a_model_call_cancelled_before_it_starts_still_ends(recording, models):
    chat = sl.model(models.openai(openai.AsyncOpenAI).chat.completions.create)

    @sl.agent
    async def handle():
        asyncio.create_task(chat(**ASKED)).cancel()
        await asyncio.sleep(0)

    asyncio.run(handle())
    gc.collect()

    assert recording.rows("SELECT model, error FROM steps") == [("gpt-4o", "cancelled")]
