"""`attach` on real agents of the OpenAI Agents SDK, against the model stand-in."""

import asyncio
import copy
import json
import queue
import uuid
from concurrent.futures import ThreadPoolExecutor

import agents
import openai
import pytest
from agents import (
    Agent,
    ModelSettings,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    function_tool,
)
from agents.mcp import MCPServer
from mcp.types import CallToolResult, TextContent, Tool, ToolAnnotations

import shadowloop as sl
from shadowloop.integrations.openai_agents import calls as openai_agents_models
from shadowloop.sdk import patching
from tests.integration.integrations.support_chat import (
    EFFECTS,
    LOOK_UP,
    SCRIPT,
    Verdict,
    assert_as_the_plain_loop,
    assert_the_examples_rows,
    get_order,
    mirrored,
    refund,
    run_script,
    runaway_tool,
    statuses,
    without,
)
from tests.support.chats import calls, result, says, usage, user
from tests.support.model_server import Raw
from tests.support.recording import read_only_hints

QUESTION = "Refund A17."


@pytest.fixture(autouse=True)
def _no_trace_upload():
    agents.set_trace_processors([])


@pytest.fixture
def runaway(models):
    return runaway_tool(models)


def responses_model(models):
    return agents.OpenAIResponsesModel("gpt-4o", models.openai(openai.AsyncOpenAI))


def chat_model(models):
    return agents.OpenAIChatCompletionsModel("gpt-4o", models.openai(openai.AsyncOpenAI))


class OwnModel(agents.Model):
    """Like the models of other providers, it goes to its server by a way of its own."""

    model = "gpt-4o"

    def __init__(self, models):
        self.client = models.openai(openai.AsyncOpenAI)

    async def get_response(self, system_instructions, input, *args, **kwargs):
        response = await self.client.responses.create(model="gpt-4o", input=input)
        used = agents.Usage(
            input_tokens=response.usage.input_tokens, output_tokens=response.usage.output_tokens
        )
        return agents.ModelResponse(response.output, used, response.id)

    async def stream_response(self, system_instructions, input, *args, **kwargs):
        async for event in await self.client.responses.create(
            model="gpt-4o", input=input, stream=True
        ):
            yield event


def support(model, tools=(get_order, refund), name="support", **options):
    tools = [
        tool if isinstance(tool, agents.FunctionTool) else function_tool(tool) for tool in tools
    ]
    return Agent(name, model=model, tools=tools, **options)


def run(agent, question=QUESTION, **options):
    return asyncio.run(Runner.run(agent, question, **options))


def run_sync(agent, question=QUESTION, **options):
    """In a thread, because it leaves an event loop behind."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(Runner.run_sync, agent, question, **options).result()


def run_streamed(agent, question=QUESTION, **options):
    async def read():
        streamed = Runner.run_streamed(agent, question, **options)
        async for _ in streamed.stream_events():
            pass
        return streamed

    return asyncio.run(read())


BOTH_WAYS = pytest.mark.parametrize("way", [run, run_streamed])
MODELS_AND_WAYS = pytest.mark.parametrize(
    ("model", "way"),
    [
        *[
            (model, way)
            for model in (responses_model, chat_model, OwnModel)
            for way in (run, run_streamed)
        ],
        (responses_model, run_sync),
    ],
)


@MODELS_AND_WAYS
def test_an_agent_gives_the_rows_of_the_plain_loop(recording, models, model, way):
    models.answer_in_turn(*SCRIPT)
    agent = sl.attach(support(model(models)), version="v1", effects=EFFECTS)

    assert way(agent).final_output == "Refunded."

    assert not [span for span in recording.spans() if "shadowloop.status" in span.attributes]
    assert len(recording.spans("chat")) == 3
    assert_as_the_plain_loop(recording, models)


@pytest.mark.parametrize("own_client", [False, True])
@BOTH_WAYS
def test_a_subclass_of_openais_model_gives_them_too(recording, models, own_client, way):
    class Routed(agents.OpenAIChatCompletionsModel):
        def _get_client(self):
            return self._client if own_client else super()._get_client()

    models.answer_in_turn(*SCRIPT)
    model = Routed("gpt-4o", models.openai(openai.AsyncOpenAI))

    way(sl.attach(support(model), version="v1", effects=EFFECTS))

    assert_as_the_plain_loop(recording, models)


@BOTH_WAYS
def test_the_mirrored_request_is_the_live_one(recording, models, way):
    models.answer_in_turn(*SCRIPT[:2], says('{"refunded": true}', usage=usage(9)))
    settings = ModelSettings(
        temperature=0.3, max_tokens=50, tool_choice="get_order", extra_args={"seed": 7}
    )
    model = chat_model(models)
    agent = support(
        model,
        instructions="Be brief.",
        output_type=Verdict,
        model_settings=settings,
        handoffs=[support(model, name="billing")],
    )

    way(sl.attach(agent))

    live = [without(request, "stream", "stream_options") for request in models.requests]
    assert {"tools", "tool_choice", "seed", "response_format"} <= live[0].keys()
    assert mirrored(recording, models) == live


@BOTH_WAYS
def test_a_responses_request_is_mirrored_as_the_same_question(recording, models, way):
    models.answer_in_turn(SCRIPT[0], says('{"refunded": true}', usage=usage(9)))
    settings = ModelSettings(temperature=0.3, max_tokens=50, tool_choice="auto")
    agent = support(
        responses_model(models),
        instructions="Be brief.",
        output_type=Verdict,
        model_settings=settings,
    )

    way(sl.attach(agent.clone(reset_tool_choice=False)))

    live = models.requests[-1]
    assert mirrored(recording, models)[-1] == {
        "model": "gpt-4o",
        "messages": [
            {"role": "system", "content": "Be brief."},
            user(QUESTION),
            calls((*LOOK_UP, "c1")),
            result("A17 was lost", "c1"),
        ],
        "tools": [
            {"type": "function", "function": without(tool, "type")} for tool in live["tools"]
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": without(live["text"]["format"], "type"),
        },
        "temperature": 0.3,
        "max_completion_tokens": 50,
        "tool_choice": "auto",
    }


def test_another_providers_model_is_mirrored_from_what_it_was_given(recording, models):
    models.answer = lambda body: says("Hello.", usage=usage(9))
    agent = support(
        OwnModel(models), instructions="Be brief.", model_settings=ModelSettings(max_tokens=50)
    )

    run(sl.attach(agent))

    [request] = mirrored(recording, models)
    assert request["messages"] == [{"role": "system", "content": "Be brief."}, user(QUESTION)]
    assert [tool["function"]["name"] for tool in request["tools"]] == ["get_order", "refund"]
    assert request["max_tokens"] == 50


@pytest.mark.parametrize("model", [responses_model, OwnModel])
@BOTH_WAYS
def test_server_side_history_is_marked(recording, models, model, way):
    models.answer = lambda body: says("Hello.", usage=usage(9))
    agent = sl.attach(support(model(models)))

    way(agent, previous_response_id="resp_0")
    way(agent, conversation_id="conv_1")

    marks = [span.attributes["shadowloop.request.unrecorded"] for span in recording.spans("chat")]
    assert marks == [("previous_response_id",), ("conversation",)]


@BOTH_WAYS
def test_the_conversation_comes_from_the_framework(recording, models, way):
    models.answer = lambda body: says("Hello.", usage=usage(9))
    agent = sl.attach(support(responses_model(models)))

    way(agent, session=agents.SQLiteSession("session-1"))
    way(agent, conversation_id="conv_1")
    way(agent, run_config=RunConfig(group_id="group-1"))
    with agents.trace("chat", group_id="group-2"):
        way(agent)
    way(agent)

    assert recording.rows("SELECT conversation_id FROM runs ORDER BY started_at") == [
        ("session-1",),
        ("conv_1",),
        ("group-1",),
        ("group-2",),
        (None,),
    ]


@BOTH_WAYS
def test_a_handoff_is_a_tool_call_and_stays_in_the_run(recording, models, way):
    models.answer_in_turn(calls(("transfer_to_billing", {}), usage=usage(9)), *SCRIPT[1:])
    billing = support(chat_model(models), name="billing")
    agent = sl.attach(support(responses_model(models), handoffs=[billing]))

    assert way(agent).last_agent is billing

    assert recording.rows("SELECT agent, steps FROM runs") == [("support", 3)]
    assert recording.rows("SELECT tool, result, failed, effect FROM tool_calls ORDER BY step") == [
        ("transfer_to_billing", '{"assistant": "billing"}', False, "handoff"),
        ("refund", "paid 5", False, "write"),
    ]
    assert [span.attributes["shadowloop.node"] for span in recording.spans("chat")] == [
        "support",
        "billing",
        "billing",
    ]


def test_agents_that_hand_off_to_each_other_for_ever_are_stopped(recording, models):
    models.answer = lambda body: calls(
        (body["tools"][-1]["function"]["name"], {}, f"c{len(models.requests)}")
    )
    billing = support(chat_model(models), name="billing")
    agent = sl.attach(support(chat_model(models), handoffs=[billing]), breaker=sl.Breaker())
    billing.handoffs.append(agent)

    with pytest.raises(sl.BreakerTripped):
        run(agent, max_turns=50)

    assert recording.rows("SELECT DISTINCT effect FROM tool_calls") == [("handoff",)]
    assert statuses(recording) == ["tripped"]


@BOTH_WAYS
def test_an_agent_as_a_tool_is_a_run_of_its_own(recording, models, way):
    models.answer_in_turn(
        calls(("ask_clerk", {"input": "A17?"})), calls(LOOK_UP), says("Lost."), says("Sorry.")
    )
    clerk = support(chat_model(models), name="clerk").as_tool("ask_clerk", "Asks the clerk.")

    way(sl.attach(support(chat_model(models), [clerk]), effects=EFFECTS))

    assert recording.rows(
        "SELECT agent, steps, parent_run_id IS NULL, tool, result, effect FROM runs JOIN tool_calls USING (run_id) ORDER BY 1"
    ) == [
        ("clerk", 2, False, "get_order", "A17 was lost", "read"),
        ("support", 2, True, "ask_clerk", "Lost.", "write"),
    ]


def test_a_runaway_agent_as_a_tool_is_stopped_and_its_caller_goes_on(recording, models, runaway):
    looping = [calls((*LOOK_UP, f"c{number}")) for number in range(5)]
    models.answer_in_turn(calls(("ask_clerk", {"input": "A17?"})), *looping, says("Sorry."))
    clerk = support(chat_model(models), [runaway], name="clerk").as_tool("ask_clerk", "Asks.")

    assert (
        run(
            sl.attach(support(chat_model(models), [clerk]), breaker=sl.Breaker(fallback="Stuck."))
        ).final_output
        == "Sorry."
    )

    assert (runaway.count, statuses(recording)) == (4, ["ok", "tripped"])
    assert recording.rows("SELECT failed FROM tool_calls WHERE tool = 'ask_clerk'") == [(True,)]


class Shop(MCPServer):
    name = "shop"

    async def connect(self): ...
    async def cleanup(self): ...
    async def list_prompts(self): ...
    async def get_prompt(self, name, arguments=None): ...

    async def list_tools(self, run_context=None, agent=None):
        return [
            Tool(
                name=name,
                input_schema={"type": "object"},
                annotations=ToolAnnotations(read_only_hint=name == "get_order"),
            )
            for name in ("get_order", "refund")
        ]

    async def call_tool(self, tool_name, arguments, meta=None):
        text = "declined" if tool_name == "refund" else "lost"
        return CallToolResult(
            content=[TextContent(type="text", text=text)], is_error=text == "declined"
        )


def test_an_mcp_servers_tools_are_tool_calls_and_its_error_results_are_failures(recording, models):
    models.answer_in_turn(*SCRIPT)

    run(sl.attach(support(responses_model(models), [], mcp_servers=[Shop()]), effects=EFFECTS))

    assert recording.rows(
        "SELECT tool, result, failed, effect, duration_s > 0 FROM tool_calls ORDER BY step"
    ) == [
        ("get_order", "lost", False, "read", True),
        ("refund", "ToolError: declined", True, "write", True),
    ]
    assert read_only_hints(recording) == {"get_order": {True}, "refund": {False}}


def test_a_hosted_mcp_call_is_a_tool_call_and_its_credentials_are_not_recorded(recording, models):
    hosted = {
        "type": "mcp_call",
        "id": "mcp_1",
        "server_label": "shop",
        "name": "refund",
        "arguments": "{}",
        "output": "paid",
    }
    text = {
        "type": "message",
        "id": "m_1",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Done.", "annotations": []}],
    }
    whole = {"object": "response", "id": "resp_1", "status": "completed", "output": [hosted, text]}
    models.answer = lambda body: Raw(200, json.dumps(whole).encode())
    server = agents.HostedMCPTool(
        {
            "type": "mcp",
            "server_label": "shop",
            "server_url": models.root,
            "authorization": "SECRET",
        }
    )

    run(sl.attach(Agent("support", model=responses_model(models), tools=[server])))

    assert recording.rows("SELECT tool, result, failed, executed FROM tool_calls") == [
        ("refund", "paid", False, True)
    ]
    assert "SECRET" not in "".join(span.to_json() for span in recording.spans())


def test_the_context_is_not_an_argument_and_a_tool_can_annotate(recording, models):
    def get_order(context: RunContextWrapper[dict], order_id: str) -> dict:
        sl.annotate(case=order_id)
        return {"status": "lost"}

    models.answer_in_turn(calls(LOOK_UP), says("Sorry."))

    run(sl.attach(support(chat_model(models), [get_order])), context={"key": "SECRET"})

    assert recording.rows(
        "SELECT case_id, arguments, result FROM tool_calls JOIN runs USING (run_id)"
    ) == [("A17", '{"order_id": "A17"}', '{"status":"lost"}')]


@pytest.mark.parametrize(("timeout", "shown"), [(None, "the shop is closed"), (0.01, "timed out")])
def test_a_failure_that_becomes_a_message_is_still_a_failure(recording, models, timeout, shown):
    @function_tool(timeout=timeout)
    async def get_order(order_id: str) -> str:
        await asyncio.sleep(5 if timeout else 0)
        raise OSError("the shop is closed")

    models.answer_in_turn(calls(LOOK_UP), says("Sorry."))

    assert run(sl.attach(support(chat_model(models), [get_order]))).final_output == "Sorry."

    assert recording.rows(f"SELECT failed, result LIKE '%{shown}%' FROM tool_calls") == [
        (True, True)
    ]


@MODELS_AND_WAYS
def test_a_runaway_is_stopped_before_its_next_tool(recording, models, runaway, model, way):
    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        way(sl.attach(support(model(models), [runaway]), breaker=sl.Breaker()))

    assert (len(models.requests), runaway.count) == (5, 4)
    assert statuses(recording) == ["tripped"]


@BOTH_WAYS
def test_a_trip_that_the_framework_swallows_still_stops_the_run(recording, models, runaway, way):
    async def refund(order_id: str) -> str:
        return sl.model(lambda messages: "checked")([user("Check.")])

    models.answer = lambda body: calls(("refund", {"order_id": "A17"}), LOOK_UP)
    agent = sl.attach(
        support(chat_model(models), [refund, runaway]), breaker=sl.Breaker(max_steps=1)
    )

    with pytest.raises(sl.BreakerTripped):
        way(agent)

    assert (len(models.requests), runaway.count) == (1, 0)
    assert statuses(recording) == ["tripped"]


@pytest.mark.parametrize("way", [run, run_sync, run_streamed])
def test_a_text_fallback_is_the_results_final_output(recording, models, runaway, way):
    agent = sl.attach(support(chat_model(models), [runaway]), breaker=sl.Breaker(fallback="Sorry."))

    answer = way(agent)

    assert (answer.final_output, answer.last_agent) == ("Sorry.", agent)
    assert answer.to_input_list()[-1]["content"][0]["text"] == "Sorry."
    assert statuses(recording) == ["tripped"]


@BOTH_WAYS
def test_without_a_breaker_it_sends_and_raises_what_the_original_does(
    recording, models, runaway, way
):
    original = support(chat_model(models), [runaway])
    sent = []
    for agent in (sl.attach(original), original):
        models.requests.clear()
        with pytest.raises(agents.MaxTurnsExceeded):
            way(agent, max_turns=7)
        sent.append(list(models.requests))

    assert sent[0] == sent[1]
    assert recording.rows("SELECT status, steps FROM runs") == [("error", 7)]


def test_an_error_of_ours_does_not_reach_the_agent_or_disarm_the_breaker(
    recording, models, runaway, monkeypatch
):
    monkeypatch.setattr(openai_agents_models, "read_body", None)
    recording.expected_errors = 5

    with pytest.raises(sl.BreakerTripped):
        run(sl.attach(support(chat_model(models), [runaway]), breaker=sl.Breaker()))


@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_concurrent_runs_do_not_cross(recording, models, way):
    def answer(body):
        if body["input"][1:]:
            return says("Done.", usage=usage(9))
        return calls(("get_order", {"order_id": body["input"][0]["content"]}), usage=usage(9))

    models.answer = answer
    agent = sl.attach(support("gpt-4o"), breaker=sl.Breaker(max_steps=2))
    orders = [f"A{number:02}" for number in range(8)]

    def handle(order):
        provider = agents.OpenAIProvider(openai_client=models.openai(openai.AsyncOpenAI))
        return Runner.run(
            agent, order, run_config=RunConfig(group_id=order, model_provider=provider)
        )

    async def handle_all():
        await asyncio.gather(*map(handle, orders))

    if way == "threads":
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(asyncio.run, map(handle, orders)))
    else:
        asyncio.run(handle_all())

    assert recording.rows(
        "SELECT conversation_id, steps, parent_run_id, result FROM runs JOIN tool_calls USING (run_id) ORDER BY 1"
    ) == [(order, 2, None, f"{order} was lost") for order in orders]


@BOTH_WAYS
def test_a_pause_for_approval_is_not_an_error(recording, models, way):
    models.answer_in_turn(*SCRIPT[1:])
    tools = [function_tool(refund, needs_approval=True)]
    agent = sl.attach(support(responses_model(models), tools), breaker=sl.Breaker())

    paused = way(agent, run_config=RunConfig(group_id="chat-1"))
    state = asyncio.run(RunState.from_json(agent, paused.to_state().to_json()))
    state.approve(state.get_interruptions()[0])

    assert way(agent, state).final_output == "Refunded."
    assert recording.rows("SELECT status, conversation_id FROM runs ORDER BY started_at") == [
        ("paused", "chat-1"),
        ("ok", "chat-1"),
    ]
    assert recording.rows("SELECT result, failed FROM tool_calls WHERE executed") == [
        ("paid 5", False)
    ]


def test_a_pause_inside_an_agent_as_a_tool_pauses_both_runs(recording, models):
    models.answer_in_turn(calls(("ask_clerk", {"input": "A17?"})), SCRIPT[1])
    clerk = support(chat_model(models), [function_tool(refund, needs_approval=True)], name="clerk")

    assert run(
        sl.attach(support(chat_model(models), [clerk.as_tool("ask_clerk", "Asks.")]))
    ).interruptions

    assert statuses(recording) == ["paused", "paused"]
    assert recording.rows("SELECT DISTINCT executed FROM tool_calls") == [(False,)]


@pytest.mark.parametrize("model", [responses_model, chat_model])
@pytest.mark.parametrize(("cancels", "status"), [(True, "cancelled"), (False, "ok")])
def test_leaving_a_stream_early_ends_the_run_once(
    recording, models, caplog, model, cancels, status
):
    """Unless it is cancelled, the framework's loop goes on to its end with nobody reading."""
    models.answer_in_turn(*SCRIPT)

    async def leave():
        streamed = Runner.run_streamed(sl.attach(support(model(models))), QUESTION)
        async for event in streamed.stream_events():
            if event.type == "raw_response_event":
                break
        if cancels:
            streamed.cancel()
        await asyncio.wait([streamed.run_loop_task])

    asyncio.run(leave())

    assert len(recording.spans("invoke_agent")) == 1
    assert len(recording.spans("chat")) == len(models.requests)
    assert statuses(recording) == [status]
    # The HTTP client's own generators, which the framework leaves open, can race with the loop's end.
    assert not [message for message in caplog.messages if "Response.aiter" not in message]


def test_a_clone_stays_attached_and_the_original_is_left_alone(recording, models):
    original = support(chat_model(models))
    agent = sl.attach(original, name="attached")

    for variant in (agent.clone(instructions="Be brief."), original, original.clone()):
        run(variant)

    assert agent == original
    assert recording.rows("SELECT agent FROM runs") == [("attached",)]


@pytest.mark.parametrize("way", [run, run_streamed])
def test_a_plainly_attached_agent_joins_the_run_around_it(recording, models, runaway, way):
    agent = sl.attach(support(chat_model(models), [runaway]), effects=EFFECTS)
    handle = sl.agent(way, name="endpoint", breaker=sl.Breaker(fallback="Sorry."))

    assert handle(agent, run_config=RunConfig(group_id="chat-1")) == "Sorry."
    assert recording.rows("SELECT agent, status, steps, conversation_id FROM runs") == [
        ("endpoint", "tripped", 5, "chat-1")
    ]


@BOTH_WAYS
def test_what_is_decorated_as_well_is_recorded_once(recording, models, way):
    models.answer_in_turn(*SCRIPT)
    client = models.openai(openai.AsyncOpenAI)
    client.chat.completions.create = sl.model(client.chat.completions.create)
    tools = [sl.tool(get_order, effect="read"), sl.tool(refund, effect="write")]

    way(
        sl.attach(support(agents.OpenAIChatCompletionsModel("gpt-4o", client), tools), version="v1")
    )

    assert (len(recording.spans("execute_tool")), len(recording.spans("chat"))) == (2, 6)
    assert_as_the_plain_loop(recording, models)


def test_a_version_that_lacks_a_patched_function_is_refused_and_left_unpatched():
    class Framework:
        kept = "original"

    wanted = [
        patching.Patch(Framework, name, lambda original: "patched") for name in ("kept", "gone")
    ]

    with pytest.raises(RuntimeError, match="version of openai-agents, which has no gone"):
        patching.apply_once("openai-agents", wanted)
    assert Framework.kept == "original"


@pytest.mark.parametrize("instrumented", [False, True], ids=["alone", "with OpenInference"])
def test_the_example_answers_and_is_one_run(workspace, models, instrumented):
    script = """
import runpy, sys
import agents
agents.set_trace_processors([])
if sys.argv[1] == "True":
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
    OpenAIAgentsInstrumentor().instrument()
    agent = runpy.run_path("examples/openai_agents_agent.py")["agent"]
    sys.modules["shadowloop"].configure()
    config = agents.RunConfig(group_id="chat-1")  # it listens to the tracing that the example turns off
    print(agents.Runner.run_sync(agent, "Refund A17.", run_config=config).final_output)
else:
    runpy.run_path("examples/openai_agents_agent.py", run_name="__main__")
"""
    printed, scopes = run_script(workspace, models, script, instrumented)

    assert printed == "Refunded.\n"
    assert any("openinference" in scope for scope in scopes) == instrumented
    assert_the_examples_rows(workspace)


@BOTH_WAYS
@pytest.mark.parametrize("in_parallel", [True, False])
def test_a_guardrails_refusal_is_an_error(recording, models, way, in_parallel):
    @agents.input_guardrail(run_in_parallel=in_parallel)
    async def refuse(context, agent, question):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        way(sl.attach(support(chat_model(models), input_guardrails=[refuse])))

    assert statuses(recording) == ["error"]


def test_a_deep_copy_calls_the_same_hook(recording, models, runaway):
    tickets = queue.Queue()
    agent = sl.attach(Agent("support"), breaker=sl.Breaker(on_trip=tickets.put))

    with pytest.raises(sl.BreakerTripped):
        run(copy.deepcopy(agent).clone(model=chat_model(models), tools=[function_tool(runaway)]))

    assert tickets.get_nowait().rule == "repeated_call"


@BOTH_WAYS
@pytest.mark.parametrize("link", ["history", "session", "response"])
def test_the_turns_after_a_handoff_stay_attached(recording, models, runaway, way, link):
    unique = uuid.uuid4().hex
    session = agents.SQLiteSession(unique)

    def next_turn(last):
        if link == "history":
            return way(last.last_agent, [*last.to_input_list(), user("And?")])
        if link == "session":
            return way(last.last_agent, "And?", session=session)
        return way(last.last_agent, "And?", previous_response_id=last.last_response_id)

    looping = [calls((*LOOK_UP, f"{unique}{number}")) for number in range(5)]
    handoff = calls(("transfer_to_billing", {}, unique))
    script = [handoff, *map(says, ("One.", "Another chat.", "Two.")), *looping]
    models.answer_in_turn(*(reply | {"usage": usage(9)} for reply in script))
    billing = support(responses_model(models), [runaway], name="billing")
    agent = sl.attach(
        support(responses_model(models), handoffs=[billing]), breaker=sl.Breaker(fallback="Sorry.")
    )

    first = way(agent, session=session if link == "session" else None)
    way(billing)
    second = next_turn(first)

    assert second.last_agent is billing
    assert (next_turn(second).final_output, runaway.count) == ("Sorry.", 4)
    assert recording.rows("SELECT agent, status, steps FROM runs ORDER BY started_at") == [
        ("support", "ok", 2),
        ("support", "ok", 1),
        ("support", "tripped", 5),
    ]
