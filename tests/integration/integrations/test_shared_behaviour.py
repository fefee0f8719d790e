"""What holds alike for Pydantic AI, LlamaIndex and AutoGen."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import shadowloop as sl
from shadowloop.integrations import clients
from shadowloop.integrations.attachment import Attachment
from tests.integration.integrations.drivers import (
    ANSWER,
    DRIVERS,
    ORDER,
    get_order,
    mirrored,
    question,
    refund,
    runaway,
    support,
    used,
)
from tests.support.chats import calls, says
from tests.support.model_server import Raw

STEPS = "SELECT step, turn, context_tokens, output_tokens, tokens_estimated FROM steps ORDER BY 1"
CALLS = "SELECT step, tool, arguments, result, failed, effect FROM tool_calls ORDER BY 1"
EXPECTED_STEPS = [(1, 1, 100, 10, False), (2, 1, 150, 20, False), (3, 1, 200, 5, False)]
EXPECTED_CALLS = [
    (1, "get_order", '{"order_id": "A17"}', "A17 has shipped", False, "read"),
    (2, "refund", '{"order_id": "A17"}', "refunded 5.0", False, "write"),
]
READS = {"get_*": "read"}


@pytest.fixture(params=DRIVERS)
def driver(request, models):
    models.answer = support
    return DRIVERS[request.param](models.url)


@pytest.fixture(params=["whole", "streamed"])
def either_way(request, driver):
    driver.streamed = request.param == "streamed"


def ask(driver, agent):
    return asyncio.run(driver.ask(agent))


def test_a_run_has_the_steps_calls_and_tokens_of_a_plain_loop(driver, either_way, recording):
    agent = sl.attach(driver.build(), name="support", version="v1", effects=READS)

    with sl.collect_run_ids() as run_ids:
        assert ask(driver, agent) == ANSWER

    assert recording.rows("SELECT run_id FROM runs") == [tuple(run_ids)]
    assert recording.rows("SELECT agent, version, status, complete, input_tokens FROM runs") == [
        ("support", "v1", "ok", True, 450)
    ]
    assert recording.rows(STEPS) == EXPECTED_STEPS
    assert recording.rows(CALLS) == EXPECTED_CALLS
    assert len(recording.spans("execute_tool")) == 2
    *_, last = chats = recording.spans("chat gpt-4o")
    assert [span.status.is_ok for span in chats] == [True] * 3
    assert "shadowloop.status" not in last.attributes
    assert last.attributes["gen_ai.usage.cache_read.input_tokens"] == 128
    assert ("gen_ai.response.time_to_first_chunk" in last.attributes) == driver.streamed


def test_a_candidate_is_asked_the_live_question(driver, either_way, recording, models):
    ask(driver, sl.attach(driver.build()))
    live = list(map(question, models.requests))

    assert list(map(question, mirrored(recording, models))) == live
    assert recording.rows("SELECT kind FROM comparisons") == [("same",)] * 3


def test_without_a_breaker_the_agent_sends_what_it_did_and_the_original_is_unrecorded(
    driver, either_way, recording, models
):
    original = driver.build()
    sl.attach(original)
    ask(driver, original)
    assert recording.spans() == []
    plain, models.requests = models.requests, []

    attached = sl.attach(driver.build())
    ask(driver, attached)

    assert isinstance(attached, type(original))
    assert models.requests == plain


def test_a_runaway_is_stopped_before_its_tool_runs_again(driver, either_way, recording, models):
    paid = []

    def refund(order_id: str) -> str:
        paid.append(order_id)
        return "try again"

    models.answer = runaway
    agent = sl.attach(driver.build([refund]), breaker=sl.Breaker(max_repeats=2))

    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        ask(driver, agent)

    assert (len(models.requests), len(paid)) == (3, 2)
    assert recording.rows("SELECT status, steps FROM runs") == [("tripped", 3)]


def test_a_text_fallback_comes_as_the_frameworks_result(driver, either_way, recording, models):
    models.answer, told = runaway, []
    breaker = sl.Breaker(max_steps=2, fallback="A person will call.", on_trip=told.append)

    assert ask(driver, sl.attach(driver.build(), breaker=breaker)) == "A person will call."

    assert len(told) == 1
    assert recording.rows("SELECT status, steps FROM runs") == [("tripped", 2)]


def test_a_trip_inside_a_tool_sticks_though_it_is_swallowed(driver, recording, models):
    chat = sl.model(lambda messages: "thought")

    def get_order(order_id: str) -> str:
        try:
            return chat(messages=[{"role": "user", "content": "think"}])
        except sl.BreakerTripped:
            return "never mind"

    agent = sl.attach(driver.build([get_order, refund]), breaker=sl.Breaker(max_steps=1))

    with pytest.raises(sl.BreakerTripped):
        ask(driver, agent)

    assert len(models.requests) == 1


def test_a_models_error_reaches_the_caller_as_it_is(driver, either_way, recording, models):
    models.answer = lambda body: Raw(400)
    with pytest.raises(Exception, match="refused") as plain:
        ask(driver, driver.build())

    with pytest.raises(plain.type, match="refused"):
        ask(driver, sl.attach(driver.build(), breaker=sl.Breaker(fallback="no")))

    assert recording.rows("SELECT status, steps FROM runs") == [("error", 1)]


def test_a_tool_that_raises_has_failed(driver, recording, models):
    def get_order(order_id: str) -> str:
        raise LookupError("no such order")

    async def attempt():
        agent = sl.attach(driver.build([get_order, refund]))
        await asyncio.gather(driver.ask(agent), return_exceptions=True)

    asyncio.run(attempt())

    [(failed, result)] = recording.rows("SELECT failed, result FROM tool_calls WHERE step = 1")
    assert failed
    assert result.endswith("no such order")


@pytest.mark.parametrize(
    ("owner", "broken", "errors"),
    [
        (Attachment, "begin_run", 1),
        (Attachment, "begin_tool_call", 2),
        (clients, "read_body", 6),
    ],
)
def test_our_errors_do_not_reach_the_agent(driver, recording, monkeypatch, owner, broken, errors):
    monkeypatch.setattr(owner, broken, lambda *_: 1 / 0)
    recording.expected_errors = errors

    assert ask(driver, sl.attach(driver.build())) == ANSWER


def test_runs_in_threads_and_tasks_do_not_cross(driver, either_way, recording, models):
    def answer(body):
        case = body["messages"][1]["content"]
        if len(body["messages"]) > 2:
            return says(case, usage=used(int(case), 1))
        return calls(("get_order", {"order_id": case}), usage=used(int(case), 1))

    def get_order(order_id: str) -> str:
        sl.annotate(case=order_id)
        return order_id

    def build():
        return sl.attach(driver.build([get_order]), breaker=sl.Breaker(max_steps=2))

    async def three_at_once(first):
        shared = build()
        remembers = hasattr(shared, "model_context")  # then one agent is one conversation
        cases = map(str, range(first, first + 3))
        await asyncio.gather(*(driver.ask(build() if remembers else shared, c) for c in cases))

    models.answer = answer
    build()  # the framework's imports are not safe to race
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda first: asyncio.run(three_at_once(first)), (1, 4)))

    assert recording.rows(
        "SELECT case_id, result, steps, input_tokens, status, parent_run_id FROM runs JOIN tool_calls USING (run_id) ORDER BY 1"
    ) == [(str(case), str(case), 2, 2 * case, "ok", None) for case in range(1, 7)]


def test_a_plainly_attached_agent_joins_the_run_around_it(driver, either_way, recording):
    agent = sl.attach(driver.build(), effects=READS)

    @sl.agent(name="endpoint")
    async def handle():
        sl.annotate(conversation="ours")
        return await driver.ask(agent)

    assert asyncio.run(handle()) == ANSWER

    assert recording.rows("SELECT agent, conversation_id FROM runs") == [("endpoint", "ours")]
    assert recording.rows(STEPS) == EXPECTED_STEPS
    assert recording.rows(CALLS) == EXPECTED_CALLS


def test_the_breaker_of_the_run_around_it_stops_it(driver, recording, models):
    models.answer = runaway
    handle = sl.agent(driver.ask, breaker=sl.Breaker(max_repeats=2, fallback="stopped"))

    assert asyncio.run(handle(sl.attach(driver.build()))) == "stopped"
    assert len(models.requests) == 3


def test_decorated_tools_and_clients_are_recorded_once(driver, either_way, recording):
    model = driver.model()
    completions = driver.client_of(model).chat.completions
    completions.create = sl.model(completions.create)
    tools = [sl.tool(get_order, effect="read"), sl.tool(refund)]

    ask(driver, sl.attach(driver.build(tools, model), breaker=sl.Breaker(max_repeats=2)))

    assert recording.rows(STEPS) == EXPECTED_STEPS
    assert recording.rows(CALLS) == EXPECTED_CALLS
    assert recording.rows("SELECT input_tokens FROM runs") == [(450,)]
    assert len(recording.spans("execute_tool")) == 2


def test_attaching_again_replaces_the_options(driver, recording):
    ask(driver, sl.attach(sl.attach(driver.build(), name="old"), name="new"))

    assert recording.rows("SELECT agent, steps FROM runs") == [("new", 3)]
    assert len(recording.spans("chat")) == 3


def test_a_client_that_is_not_tapped_is_recorded_but_not_mirrored(
    driver, either_way, recording, models, monkeypatch
):
    monkeypatch.setattr("shadowloop.sdk.tracing.requests._MODEL_PATHS", ())

    ask(driver, sl.attach(driver.build(), effects=READS))

    assert recording.rows(STEPS) == EXPECTED_STEPS
    assert recording.rows(CALLS) == EXPECTED_CALLS
    assert ORDER["order_id"] in recording.spans("chat")[-1].attributes["gen_ai.input.messages"]
    assert mirrored(recording, models) == []


def test_importing_shadowloop_loads_no_framework():
    listing = "import sys, shadowloop; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", listing], text=True).split()

    assert "shadowloop.integrations.attach" in loaded
    assert not {"pydantic_ai", "llama_index", "workflows", "autogen_core"} & set(loaded)
