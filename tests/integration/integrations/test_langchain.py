"""`attach` on real LangChain and LangGraph agents, against the model stand-in."""

import asyncio
import json
import operator
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, interrupt

import shadowloop as sl
from shadowloop.integrations.langchain import calls as langchain_calls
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
from tests.support.chats import calls, says, usage, user
from tests.support.model_server import Raw
from tests.support.recording import read_only_hints

QUESTION = {"messages": [("user", "Refund A17.")]}
THREAD = {"configurable": {"thread_id": "chat-1"}}


@pytest.fixture(autouse=True)
def _no_langsmith(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def chat_model(models, **options):
    return ChatOpenAI(model="gpt-4o", base_url=models.url, api_key="none", max_retries=0, **options)


def prebuilt(model, tools=(get_order, refund), **options):
    return create_agent(model, tools, **options)


def with_tool_node(model, tools=(get_order, refund), act=None, **options):
    bound = model.bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", act or ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile(**options)


def with_own_tool_calls(model, tools=(get_order, refund)):
    by_name = {function.__name__: tool(function) for function in tools}

    def act(state):
        chosen = state["messages"][-1].tool_calls
        return {"messages": [by_name[call["name"]].invoke(call) for call in chosen]}

    return with_tool_node(model, tools, act)


def inside_a_graph(subgraph, **options):
    graph = StateGraph(MessagesState).add_node("inner", subgraph)
    return graph.add_edge(START, "inner").compile(**options)


def as_subgraph(model, tools=(get_order, refund)):
    return inside_a_graph(prebuilt(model, tools))


def as_runnable(model, tools=(get_order, refund)):
    """A loop that reads the model's stream, and swallows whatever its tools raise."""
    bound, by_name = (
        model.bind_tools(tools),
        {function.__name__: tool(function) for function in tools},
    )

    def handle(state):
        messages = list(state["messages"])
        while True:
            first, *rest = bound.stream(messages)
            messages.append(sum(rest, first))
            if not messages[-1].tool_calls:
                return {"messages": messages}
            for call in messages[-1].tool_calls:
                try:
                    messages.append(by_name[call["name"]].invoke(call))
                except Exception as error:  # noqa: BLE001
                    messages.append(ToolMessage(str(error), tool_call_id=call["id"]))

    return RunnableLambda(handle)


async def collect(stream):
    return [chunk async for chunk in stream]


WAYS = {
    "invoke": lambda agent: agent.invoke(QUESTION),
    "ainvoke": lambda agent: asyncio.run(agent.ainvoke(QUESTION)),
    "stream": lambda agent: list(agent.stream(QUESTION)),
    "astream": lambda agent: asyncio.run(collect(agent.astream(QUESTION))),
    "astream_events": lambda agent: asyncio.run(collect(agent.astream_events(QUESTION))),
    "batch": lambda agent: agent.batch([QUESTION]),
}
AGENTS_AND_WAYS = [
    *[(build, way) for build in (prebuilt, as_runnable) for way in WAYS],
    (with_tool_node, "invoke"),
    (with_own_tool_calls, "astream_events"),
    (as_subgraph, "ainvoke"),
]


@pytest.mark.parametrize(("build", "way"), AGENTS_AND_WAYS)
def test_an_agent_gives_the_rows_of_the_plain_loop(recording, models, build, way):
    models.answer_in_turn(*SCRIPT)
    agent = sl.attach(build(chat_model(models)), name="support", version="v1", effects=EFFECTS)

    WAYS[way](agent)

    assert_as_the_plain_loop(recording, models)


@pytest.mark.parametrize("way", ["invoke", "astream_events"])
def test_the_responses_api_gives_them_too(recording, models, way):
    models.answer_in_turn(*SCRIPT)
    graph = prebuilt(chat_model(models, use_responses_api=True))

    WAYS[way](sl.attach(graph, name="support", version="v1", effects=EFFECTS))

    streamed = [
        "gen_ai.response.time_to_first_chunk" in span.attributes for span in recording.spans("chat")
    ]
    assert streamed == [way != "invoke"] * 3
    assert_as_the_plain_loop(recording, models)


@pytest.mark.parametrize("way", ["invoke", "astream_events"])
def test_the_mirrored_request_is_the_live_one(recording, models, way):
    models.answer_in_turn(*SCRIPT[:2], says('{"refunded": true}', usage=usage(9)))
    model = chat_model(models, temperature=0.3, max_tokens=50, seed=7)
    graph = prebuilt(model, system_prompt="Be brief.", response_format=ProviderStrategy(Verdict))

    WAYS[way](sl.attach(graph, name="support"))

    live = [without(request, "stream", "stream_options") for request in models.requests]
    assert {"tools", "temperature", "response_format"} <= live[2].keys()
    assert mirrored(recording, models) == live


@pytest.mark.parametrize(
    "bind",
    [
        lambda model: model.with_structured_output(Verdict),
        lambda model: model.bind_tools([get_order], tool_choice="get_order", stop=["END"]),
    ],
    ids=["a class as the format", "a forced tool"],
)
def test_a_chains_mirrored_request_is_the_live_one(recording, models, bind):
    models.answer = lambda body: says('{"refunded": true}')
    chain = ChatPromptTemplate([("system", "Judge."), ("user", "{case}")]) | bind(
        chat_model(models)
    )

    sl.attach(chain, name="support").invoke({"case": "A17"})

    live = [without(request, "stream") for request in models.requests]
    assert mirrored(recording, models) == live


def test_server_side_history_is_marked(recording, models):
    models.answer_in_turn(*SCRIPT)
    model = chat_model(models, use_responses_api=True, use_previous_response_id=True)

    sl.attach(prebuilt(model), name="support").invoke(QUESTION)

    marks = [
        span.attributes.get("shadowloop.request.unrecorded") for span in recording.spans("chat")
    ]
    assert marks == [None, ("previous_response_id",), ("previous_response_id",)]


def test_a_model_that_shows_no_payload_is_recorded_from_its_messages(recording, models):
    model = GenericFakeChatModel(messages=iter(["Hello there."]))

    assert sl.attach(model | StrOutputParser(), name="support").invoke("Hi.") == "Hello there."

    assert [request["messages"] for request in mirrored(recording, models)] == [[user("Hi.")]]


def test_a_hosted_mcp_call_is_a_tool_call(recording, models):
    hosted = {
        "type": "mcp_call",
        "id": "mcp_1",
        "server_label": "shop",
        "name": "refund",
        "arguments": '{"amount":5}',
        "error": {"type": "http_error", "code": 402, "message": "declined"},
    }
    whole = {
        "object": "response",
        "id": "resp_1",
        "model": "gpt-4o",
        "status": "completed",
        "output": [hosted],
    }
    models.answer = lambda body: Raw(200, json.dumps(whole).encode())

    sl.attach(chat_model(models, use_responses_api=True)).invoke("Refund.")

    assert recording.rows(
        "SELECT tool, arguments, result LIKE '%declined%', failed FROM tool_calls"
    ) == [("refund", '{"amount":5}', True, True)]


def test_injected_arguments_are_left_out_and_a_commands_message_is_the_result(recording, models):
    def get_order(
        order_id: str,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> Command:
        """Look an order up."""
        sl.annotate(case=order_id)
        return Command(update={"messages": [ToolMessage("lost", tool_call_id=call_id)]})

    models.answer_in_turn(calls(LOOK_UP), says("Sorry."))

    sl.attach(prebuilt(chat_model(models), [get_order])).invoke(QUESTION, THREAD)

    assert recording.rows("SELECT arguments, result FROM tool_calls") == [
        ('{"order_id": "A17"}', "lost")
    ]
    assert recording.rows("SELECT case_id, conversation_id FROM runs") == [("A17", "chat-1")]


@pytest.mark.parametrize("handled_by_the_tool", [False, True])
def test_a_failure_that_becomes_a_message_is_still_a_failure(
    recording, models, handled_by_the_tool
):
    @tool
    def get_order(order_id: str) -> str:
        """Look an order up."""
        raise ToolException("the shop is closed")

    get_order.handle_tool_error = handled_by_the_tool
    models.answer_in_turn(calls(LOOK_UP), says("Sorry."))

    sl.attach(with_tool_node(chat_model(models), [get_order])).invoke(QUESTION)

    assert recording.rows("SELECT failed, result LIKE '%the shop is closed' FROM tool_calls") == [
        (True, True)
    ]
    assert statuses(recording) == ["ok"]


@pytest.fixture
def runaway(models):
    return runaway_tool(models)


def retrying(model, tools):
    return prebuilt(model, tools, middleware=[ModelRetryMiddleware(initial_delay=0, jitter=False)])


@pytest.mark.parametrize(("build", "way"), [*AGENTS_AND_WAYS, (retrying, "invoke")])
def test_a_runaway_is_stopped_before_its_next_tool(recording, models, runaway, build, way):
    agent = sl.attach(build(chat_model(models), [runaway]), breaker=sl.Breaker())

    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        WAYS[way](agent)

    assert (len(models.requests), runaway.count) == (5, 4)
    assert statuses(recording) == ["tripped"]


def test_a_trip_that_the_tool_node_swallows_still_stops_the_run(recording, models, runaway):
    def refund(order_id: str) -> str:
        """Spends the run's last step."""
        return sl.model(lambda messages: "checked")([user("Check.")])

    models.answer = lambda body: calls(("refund", {"order_id": "A17"}), LOOK_UP)
    graph = with_tool_node(chat_model(models), [refund, runaway])

    with pytest.raises(sl.BreakerTripped):
        sl.attach(graph, breaker=sl.Breaker(max_steps=1)).invoke(QUESTION, {"max_concurrency": 1})

    assert (len(models.requests), runaway.count) == (1, 0)
    assert statuses(recording) == ["tripped"]


def test_a_text_fallback_is_the_last_message_of_the_state(recording, models, runaway):
    agent = sl.attach(
        prebuilt(chat_model(models), [runaway]), breaker=sl.Breaker(fallback="Sorry.")
    )

    states = [
        agent.invoke(QUESTION),
        asyncio.run(agent.ainvoke(QUESTION)),
        agent.invoke(QUESTION, version="v2").value,
        inside_a_graph(agent).invoke(QUESTION),
    ]

    for state in states:
        assert [message.type for message in state["messages"]] == [
            "human",
            *["ai", "tool"] * 4,
            "ai",
        ]
        assert state["messages"][-1].text == "Sorry."
    assert statuses(recording) == ["tripped"] * 4


def test_a_text_fallback_is_a_streams_last_item_in_its_mode(recording, models, runaway):
    agent = sl.attach(
        prebuilt(chat_model(models), [runaway]), breaker=sl.Breaker(fallback="Sorry.")
    )
    update = {"shadowloop": {"messages": [AIMessage("Sorry.")]}}

    def last(**options):
        return list(agent.stream(QUESTION, **options))[-1]

    assert last() == update
    assert last(stream_mode=["updates", "custom"], subgraphs=True) == ((), "updates", update)
    assert last(stream_mode="messages")[0].text == "Sorry."
    with pytest.raises(sl.BreakerTripped):
        last(stream_mode="custom")


def test_any_other_fallback_is_returned_as_it_is(recording, models, runaway):
    breaker = sl.Breaker(fallback=lambda trip: {"stopped": trip.rule})
    for build in (prebuilt, as_runnable):
        agent = sl.attach(build(chat_model(models), [runaway]), breaker=breaker)
        assert agent.invoke(QUESTION) == {"stopped": "repeated_call"}


def test_without_a_breaker_it_sends_and_returns_what_the_original_does(recording, models):
    original = prebuilt(chat_model(models))
    seen = []
    for agent in (sl.attach(original), original):
        models.requests.clear()
        models.answer_in_turn(*[calls((*LOOK_UP, f"c{n}")) for n in range(6)], says("No."))
        events = WAYS["astream_events"](agent)
        said = [message.content for message in events[-1]["data"]["output"]["messages"]]
        seen.append(
            ([(event["event"], event["name"]) for event in events], said, list(models.requests))
        )

    assert seen[0] == seen[1]
    assert recording.rows("SELECT status, steps FROM runs") == [("ok", 7)]


def test_an_error_of_ours_does_not_reach_the_agent_or_disarm_the_breaker(
    recording, models, runaway, monkeypatch
):
    monkeypatch.setattr(langchain_calls, "read_request", lambda *_: 1 / 0)
    recording.expected_errors = 5

    with pytest.raises(sl.BreakerTripped):
        sl.attach(prebuilt(chat_model(models), [runaway]), breaker=sl.Breaker()).invoke(QUESTION)


def test_the_models_error_reaches_the_caller_and_is_recorded(recording, models):
    models.answer = lambda body: Raw(400)

    with pytest.raises(Exception, match="refused"):
        sl.attach(prebuilt(chat_model(models))).invoke(QUESTION)

    assert statuses(recording) == ["error"]


@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_concurrent_runs_do_not_cross(recording, models, way):
    def answer(body):
        order = body["messages"][0]["content"]
        return says("Done.") if body["messages"][1:] else calls(("get_order", {"order_id": order}))

    models.answer = answer
    agent = sl.attach(prebuilt(chat_model(models)), breaker=sl.Breaker(max_steps=2))
    orders = [f"A{number:02}" for number in range(12)]
    questions = [{"messages": [("user", order)]} for order in orders]
    configs = [{"configurable": {"thread_id": order}} for order in orders]

    if way == "threads":
        agent.batch(questions, configs)
    else:
        asyncio.run(agent.abatch(questions, configs))

    assert recording.rows(
        "SELECT conversation_id, steps, parent_run_id, result FROM runs JOIN tool_calls USING (run_id) ORDER BY 1"
    ) == [(order, 2, None, f"{order} was lost") for order in orders]


def test_a_tool_in_a_plain_thread_pool_stays_in_its_run(recording):
    def handle(order):
        with ThreadPoolExecutor() as pool:
            return pool.submit(tool(get_order).invoke, order).result()

    sl.attach(RunnableLambda(handle)).invoke("A17")

    assert recording.rows("SELECT arguments, result FROM tool_calls") == [
        ('{"order_id":"A17"}', "A17 was lost")
    ]


@pytest.mark.parametrize("asks", ["the tool", "middleware"])
@pytest.mark.parametrize("way", ["invoke", "messages", "wrapped"])
def test_a_pause_for_approval_is_not_an_error(recording, models, asks, way):
    def refund(order_id: str, amount: int) -> str:
        """Pay back."""
        if asks == "the tool":
            interrupt("May I?")
        return "paid"

    models.answer_in_turn(*SCRIPT[1:])
    middleware = [HumanInTheLoopMiddleware({"refund": asks == "middleware"})]
    graph = prebuilt(
        chat_model(models), [refund], middleware=middleware, checkpointer=InMemorySaver()
    )
    agent = sl.attach(graph.with_retry() if way == "wrapped" else graph, breaker=sl.Breaker())

    if way == "messages":
        asyncio.run(collect(agent.astream(QUESTION, THREAD, stream_mode="messages")))
    else:
        agent.invoke(QUESTION, THREAD)
    assert graph.get_state(THREAD).interrupts
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)

    assert statuses(recording) == ["paused", "ok"]
    assert recording.rows("SELECT result, failed FROM tool_calls WHERE executed") == [
        ("paid", False)
    ]


def test_going_on_in_the_parent_graph_is_not_a_pause(recording):
    inner = StateGraph(MessagesState).add_node(
        "leave", lambda state: Command(graph=Command.PARENT, update={"messages": ["left"]})
    )

    inside_a_graph(sl.attach(inner.add_edge(START, "leave").compile())).invoke(QUESTION)

    assert statuses(recording) == ["ok"]


@pytest.mark.parametrize("build", [prebuilt, lambda model: operator.itemgetter("messages") | model])
@pytest.mark.parametrize("way", ["stream", "astream", "astream_events"])
def test_leaving_a_stream_early_ends_the_run_once(recording, models, caplog, build, way):
    models.answer = lambda body: calls(LOOK_UP)
    agent = sl.attach(build(chat_model(models)))

    async def leave():
        stream = getattr(agent, way)(QUESTION)
        await anext(stream)
        await stream.aclose()

    if way == "stream":
        for _ in agent.stream(QUESTION):
            break
    else:
        asyncio.run(leave())

    assert [span.attributes["shadowloop.status"] for span in recording.spans("invoke_agent")] == [
        "cancelled"
    ]
    # The HTTP client's own generators, which the framework leaves open, can race with the loop's end.
    assert not [message for message in caplog.messages if "Response.aiter" not in message]


def test_the_attached_graph_does_all_that_the_original_did(recording, models):
    class Count(TypedDict):
        total: Annotated[int, operator.add]

    builder = StateGraph(Count).add_node("add", lambda state: {"total": 1}).add_edge(START, "add")
    original = builder.compile(InMemorySaver(), name="counter")
    agent = sl.attach(sl.attach(original, name="replaced"))

    assert agent.with_config(THREAD).invoke({"total": 1}) == {"total": 2}
    agent.update_state(THREAD, {"total": 10})

    assert agent.get_state(THREAD).values == {"total": 12}
    assert isinstance(agent, type(original))
    assert agent.get_graph().draw_mermaid() == original.get_graph().draw_mermaid()
    assert [name for name, _ in inside_a_graph(agent).get_subgraphs()] == ["inner"]
    assert recording.rows("SELECT agent, conversation_id FROM runs") == [("counter", "chat-1")]


def test_the_attached_chain_keeps_its_schema_and_members_and_can_be_piped(recording, models):
    chain = ChatPromptTemplate([("user", "{case}")]) | chat_model(models)
    agent = sl.attach(chain)

    assert agent.get_input_jsonschema() == chain.get_input_jsonschema()
    assert agent.steps == chain.steps
    assert "".join((agent | StrOutputParser()).stream({"case": "A17"})) == "hello"
    assert recording.rows("SELECT status, steps FROM runs") == [("ok", 1)]


def test_a_plainly_attached_graph_joins_the_run_around_it(recording, models, runaway):
    graph = prebuilt(chat_model(models), [runaway])
    agent = sl.attach(graph, effects=EFFECTS)

    @sl.agent(name="endpoint", breaker=sl.Breaker(fallback="Sorry."))
    def handle():
        return agent.invoke(QUESTION, THREAD)

    assert handle() == "Sorry."
    assert recording.rows("SELECT agent, status, steps, conversation_id FROM runs") == [
        ("endpoint", "tripped", 5, "chat-1")
    ]


def test_an_attached_agent_inside_a_tool_is_a_run_of_its_own(recording, models):
    clerk = sl.attach(prebuilt(chat_model(models), name="clerk"))

    def get_order(order_id: str) -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": [order_id]})["messages"][-1].text

    models.answer_in_turn(calls(LOOK_UP), says("Lost."), says("Sorry."))

    sl.attach(prebuilt(chat_model(models), [get_order]), name="support").invoke(QUESTION)

    assert recording.rows("SELECT agent, steps, parent_run_id IS NULL FROM runs ORDER BY 1") == [
        ("clerk", 1, False),
        ("support", 2, True),
    ]


def test_what_is_decorated_as_well_is_recorded_once(recording, models):
    models.answer_in_turn(*SCRIPT)
    model = chat_model(models)
    model.client.create = sl.model(model.client.create)
    tools = [sl.tool(get_order, effect="read"), sl.tool(refund, effect="write")]

    sl.attach(prebuilt(model, tools), name="support", version="v1").invoke(QUESTION)

    assert (len(recording.spans("execute_tool")), len(recording.spans("chat"))) == (2, 6)
    assert_as_the_plain_loop(recording, models)


@pytest.mark.parametrize(
    ("build", "node"), [(prebuilt, "model"), (with_tool_node, "think"), (as_runnable, None)]
)
def test_a_model_call_names_its_node(recording, models, build, node):
    sl.attach(build(chat_model(models))).invoke(QUESTION)

    assert [span.attributes.get("shadowloop.node") for span in recording.spans("chat")] == [node]


def test_what_is_not_a_runnable_is_refused():
    with pytest.raises(TypeError, match="takes a LangChain runnable"):
        sl.attach(AIMessage("hello"))


@pytest.mark.parametrize("instrumented", [False, True], ids=["alone", "with OpenInference"])
def test_the_example_answers_and_is_one_run(workspace, models, instrumented):
    script = """
import runpy, sys
import shadowloop as sl
if sys.argv[1] == "True":
    from openinference.instrumentation.langchain import LangChainInstrumentor
    sl.configure()
    LangChainInstrumentor().instrument()
runpy.run_path("examples/langgraph_agent.py", run_name="__main__")
"""
    printed, scopes = run_script(workspace, models, script, instrumented)

    assert printed == "Refunded.\n"
    assert any("openinference" in scope for scope in scopes) == instrumented
    assert_the_examples_rows(workspace)


def test_importing_shadowloop_loads_no_framework():
    script = "import sys, shadowloop; print(*{name.split('.')[0] for name in sys.modules})"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"langchain", "langchain_core", "langgraph", "agents"} & set(loaded)


def test_a_web_search_is_the_tool_call_that_it_is_in_a_plain_loop(recording, models):
    action = {"type": "search", "query": "A17"}
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action}
    whole = {"object": "response", "id": "resp_1", "model": "gpt-4o", "status": "completed"}
    models.answer = lambda body: Raw(200, json.dumps(whole | {"output": [search]}).encode())
    respond = sl.model(models.openai().responses.create)

    sl.agent(lambda: respond(model="gpt-4o", input="Search."), name="plain")()
    sl.attach(chat_model(models, use_responses_api=True)).invoke("Search.")

    plain, attached = recording.rows("SELECT tool, arguments ->> 'action', failed FROM tool_calls")
    assert plain[0] == "web_search"
    assert (attached[0], attached[2]) == (plain[0], plain[2])
    assert "A17" in attached[1]


def test_mcp_annotations_are_recorded(recording, models):
    models.answer_in_turn(*SCRIPT)
    tools = tool(get_order), tool(refund)
    tools[0].metadata = {"mcp": {"tool": {"annotations": {"read_only_hint": True}}}}
    tools[1].metadata = {"destructiveHint": True}

    sl.attach(prebuilt(chat_model(models), tools)).invoke(QUESTION)

    assert read_only_hints(recording) == {"get_order": {True}, "refund": {False}}
