import asyncio
import inspect
import json
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import shadowloop as sl
from shadowloop.sdk import errors
from tests.support.chats import calls, says, usage, user
from tests.support.loops import loop, scripted


@sl.tool(effect="read")
def get_order(order_id):
    return {"id": order_id}


def test_each_iteration_is_a_span_around_its_model_and_tool_calls(recording):
    chat = scripted(calls(("get_order", {"order_id": 7}), usage=usage(10, 2)), says("done"))
    handle = sl.agent(lambda: loop(chat, {"get_order": get_order}), name="support", version="v1")

    assert handle() == "done"

    spans = recording.spans()
    names = {span.context.span_id: span.name for span in spans}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in spans] == [
        ("chat gpt-4o", "shadowloop.step"),
        ("execute_tool get_order", "shadowloop.step"),
        ("shadowloop.step", "invoke_agent support"),
        ("chat gpt-4o", "shadowloop.step"),
        ("shadowloop.step", "invoke_agent support"),
        ("invoke_agent support", None),
    ]
    model, tool = spans[0].attributes, spans[1].attributes
    assert model["gen_ai.usage.input_tokens"] == 10
    assert json.loads(model["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "help"}]}
    ]
    assert (tool["gen_ai.tool.call.id"], tool["gen_ai.tool.call.result"]) == ("call_0", '{"id":7}')


def test_annotations_describe_the_run(recording):
    @sl.agent(name="support", version=3)
    def handle():
        sl.annotate(case=17, conversation="c1", region="us", beta=True, absent=None)
        sl.annotate(success=False, trial=2)

    handle()

    assert recording.rows(
        "SELECT version, case_id, conversation_id, success, trial, labels FROM runs"
    ) == [("3", "17", "c1", False, 2, '{"beta":"true","region":"us"}')]


def test_a_step_drawn_by_hand_holds_all_its_calls(recording):
    chat = scripted(says("a", usage=usage(10, 1)), says("b", usage=usage(20, 2)))

    @sl.agent
    def handle():
        with sl.step():
            chat([user("plan")])
            chat([user("act")])
            get_order(1)
        with sl.step():
            get_order(2)

    handle()

    assert recording.rows("SELECT steps, input_tokens, output_tokens, complete FROM runs") == [
        (2, 30, 3, True)
    ]
    assert recording.rows("SELECT step, arguments FROM tool_calls ORDER BY position") == [
        (1, '{"order_id":1}'),
        (2, '{"order_id":2}'),
    ]


def test_an_exception_reaches_the_caller_unchanged_and_marks_the_run(recording):
    error = KeyError("no such order")

    @sl.tool
    def refund():
        raise error

    with pytest.raises(KeyError) as caught:
        sl.agent(lambda: refund())()

    assert caught.value is error
    assert recording.rows("SELECT status FROM runs") == [("error",)]
    assert recording.rows("SELECT failed, result FROM tool_calls") == [
        (True, "KeyError: 'no such order'")
    ]


def test_a_cancelled_task_and_a_pause_for_approval_are_not_errors(recording):
    class GraphInterrupt(Exception):
        pass

    @sl.tool
    def refund():
        raise GraphInterrupt

    @sl.agent(name="cancelled")
    async def wait():
        await asyncio.sleep(60)

    with pytest.raises(GraphInterrupt):
        sl.agent(lambda: refund(), name="paused")()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(wait(), 0.01))

    assert all(span.status.is_ok for span in recording.spans())
    assert recording.rows("SELECT agent, status FROM runs ORDER BY 1") == [
        ("cancelled", "cancelled"),
        ("paused", "paused"),
    ]
    assert recording.rows("SELECT executed FROM tool_calls") == [(False,)]


def test_wrappers_keep_the_kind_and_signature_that_frameworks_inspect():
    def plain(a: int, b: str = "x") -> str:
        """Its words."""

    async def coroutine(): ...

    def generator():
        yield

    async def async_generator():
        yield

    assert inspect.signature(sl.tool(plain)) == inspect.signature(plain)
    assert sl.tool(plain).__doc__ == "Its words."
    assert inspect.iscoroutinefunction(sl.agent(coroutine))
    assert inspect.isgeneratorfunction(sl.agent(generator))
    assert inspect.isasyncgenfunction(sl.agent(async_generator))


def test_calls_outside_any_run_work_and_warn_once(recording, caplog, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())

    assert get_order(1) == {"id": 1}
    assert scripted(says("hi"))([user("x")])["choices"][0]["message"]["content"] == "hi"
    with sl.step():
        sl.annotate(case="x")

    assert caplog.text.count("outside any run") == 1
    assert recording.spans() == []


def numbered_run(number):
    """A model for a run of `number % 4 + 1` steps, whose calls all carry its number."""
    lookups = [calls(("get_order", {"order_id": number}))] * (number % 4)
    sl.annotate(case=number)
    return scripted(*lookups, says("done"))


def assert_fifty_runs_kept_apart(recording):
    assert recording.rows(
        """SELECT case_id::INT, steps, status, count(*) FILTER (arguments->>'order_id' = case_id)
           FROM runs LEFT JOIN tool_calls USING (run_id) GROUP BY ALL ORDER BY 1"""
    ) == [(number, number % 4 + 1, "ok", number % 4) for number in range(50)]


def test_fifty_threads_that_share_a_tool_pool_keep_their_runs_apart(recording):
    all_started = threading.Barrier(50)

    @sl.agent(breaker=sl.Breaker(max_steps=4))
    def handle(number):
        chat = numbered_run(number)
        all_started.wait()
        return loop(chat, {"get_order": lambda **given: tools.submit(get_order, **given).result()})

    with ThreadPoolExecutor(3) as tools, ThreadPoolExecutor(50) as requests:
        assert list(requests.map(handle, range(50))) == ["done"] * 50

    assert_fifty_runs_kept_apart(recording)


def test_fifty_tasks_keep_their_runs_apart(recording):
    @sl.agent(breaker=sl.Breaker(max_steps=4))
    async def handle(number):
        chat = numbered_run(number)
        while chat([user("x")])["choices"][0]["finish_reason"] == "tool_calls":
            await asyncio.get_running_loop().run_in_executor(None, get_order, number)

    async def main():
        await asyncio.gather(*map(handle, range(50)))

    asyncio.run(main())

    assert_fifty_runs_kept_apart(recording)


def test_a_worker_started_in_one_run_does_not_charge_later_calls_to_it(recording):
    async def main():
        go = asyncio.Event()

        async def background():
            await go.wait()
            return get_order(1)

        task = sl.agent(lambda: asyncio.create_task(background()))()
        go.set()
        return await task

    assert asyncio.run(main()) == {"id": 1}
    assert recording.rows("SELECT tool_calls FROM runs") == [(0,)]


def test_a_sub_agent_is_its_own_run_under_its_parent(recording):
    research = sl.agent(
        lambda: loop(scripted(says("found", usage=usage(80_000))), {}), name="research"
    )

    @sl.agent(name="lead")
    def lead():
        sl.annotate(conversation="c1")
        chat = scripted(calls(("ask", {}), usage=usage(100)), says("done", usage=usage(150)))
        loop(chat, {"ask": sl.tool(research, name="ask")})

    lead()

    assert recording.rows(
        """SELECT run.agent, parent.agent AS parent, run.steps, run.peak_context_tokens, run.conversation_id
           FROM runs run LEFT JOIN runs parent ON run.parent_run_id = parent.run_id ORDER BY 1"""
    ) == [("lead", None, 2, 150, "c1"), ("research", "lead", 1, 80_000, "c1")]
    assert recording.rows("FROM findings") == []


def test_it_joins_the_applications_provider_and_trace(recording):
    tracer = recording.provider.get_tracer("application")

    @sl.tool
    def query():
        with tracer.start_as_current_span("SELECT"):
            pass

    with tracer.start_as_current_span("POST /chat") as request:
        sl.agent(lambda: query())()

    [select], [tool], [run] = (recording.spans(name) for name in ("SELECT", "execute", "invoke"))
    assert (run.parent, select.parent) == (request.get_span_context(), tool.context)
    assert recording.rows("SELECT count(*) FROM runs") == [(1,)]


def test_a_broken_tracer_does_not_reach_the_agent(recording, monkeypatch):
    monkeypatch.setattr(recording.provider.sampler, "should_sample", lambda *_: 1 / 0)
    recording.expected_errors = 1

    assert sl.agent(lambda: loop(scripted(says("done")), {}))() == "done"


def test_importing_the_package_loads_no_analytics():
    heavy = {"duckdb", "pandas", "pyarrow", "pydantic", "openai", "genai_prices"}
    code = f"import sys, shadowloop; print(sorted({heavy!r} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_pool_forked_inside_a_run_does_not_keep_its_breaker(recording):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        handle = sl.agent(lambda: pool.submit(get_order, 1).result(), breaker=sl.Breaker())
        assert [handle() for _ in range(8)] == [{"id": 1}] * 8
