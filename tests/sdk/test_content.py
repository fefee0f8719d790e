import dataclasses
import datetime
import decimal
import json
import sqlite3

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.sdk.tracing.snapshots import Snapshot
from tests.support.chats import calls, result, says, schema, user
from tests.support.loops import loop, scripted


def prompts(recording):
    return [
        json.loads(span.attributes["gen_ai.input.messages"]) for span in recording.spans("chat")
    ]


def test_two_hundred_messages_are_all_kept(recording):
    sl.agent(lambda: scripted(says("ok"))([user(str(number)) for number in range(200)]))()

    assert [message["parts"][0]["content"] for message in prompts(recording)[0]] == [
        str(number) for number in range(200)
    ]


def test_each_span_shows_what_was_sent_although_the_caller_edits_its_messages(recording):
    chat = scripted(says("ok"))

    @sl.agent
    def handle():
        history = [user("one"), user("two")]
        chat(history)
        history[0]["content"] = "edited"
        history.append(user("three"))
        chat(history)
        del history[1:]
        chat(history)
        history.clear()

    handle()

    assert [
        [message["parts"][0]["content"] for message in prompt] for prompt in prompts(recording)
    ] == [
        ["one", "two"],
        ["edited", "two", "three"],
        ["edited"],
    ]


class Hostile:
    def __repr__(self):
        raise RuntimeError("repr was called")

    __str__ = __repr__


def cyclic():
    value = {"name": "loop"}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("value", "recorded", "cut"),
    [
        ("x" * 5_000_000, "x" * 1_000_000 + "[cut: 4000000 characters]", True),
        (b"\xff\x00", '"[cut: 2 bytes]"', True),
        (cyclic(), '{"name":"loop","self":"[cut: a cycle]"}', True),
        ({"ratio": float("nan")}, '{"ratio":"nan"}', False),
        ("a\x00b", "a\x00b", False),
        ("a\ud800b", "a?b", False),
        (Hostile(), '"[cut: Hostile]"', True),
        (
            {1: 2**70, (1, 2): decimal.Decimal("1.50")},
            '{"1":1180591620717411303424,"[1, 2]":"1.50"}',
            False,
        ),
        (datetime.date(2026, 1, 31), '"2026-01-31"', False),
    ],
    ids=["huge", "bytes", "cycle", "nan", "nul", "surrogate", "repr", "numbers", "date"],
)
def test_an_awkward_value_reaches_the_agent_untouched_and_any_cut_is_marked(
    recording, value, recorded, cut
):
    echo = sl.tool(lambda given: given, name="echo")

    assert sl.agent(lambda: echo(value))() is value

    assert recording.spans("execute")[0].attributes.get("shadowloop.content.cut", False) is cut
    assert recording.rows("SELECT result FROM tool_calls") == [(recorded,)]


def test_iterators_are_not_consumed(recording):
    total = sl.tool(lambda numbers: sum(numbers), name="total")
    count = sl.model(lambda messages, tools: str(len([*messages, *tools])))

    @sl.agent
    def handle():
        return total(iter([1, 2, 3])), count(iter([user("a")]), iter([schema("total")]))

    assert handle() == (6, "2")


def test_awkward_text_in_a_prompt_does_not_lose_the_span(recording):
    history = [user("a\ud800\x00"), calls(("read", {})), result("y" * 9_000_000), user("last")]
    sl.agent(lambda: scripted(says("b\udfff"))(history))()

    [prompt] = prompts(recording)
    assert (prompt[0]["parts"][0]["content"], prompt[3]["parts"][0]["content"]) == (
        "a?\x00",
        "last",
    )
    assert recording.spans("chat")[0].attributes["shadowloop.content.cut"] is True
    assert recording.rows("SELECT turn FROM steps") == [(2,)]


def test_an_exception_whose_text_raises_still_fails_the_call(recording):
    class Unprintable(Hostile, Exception):
        pass

    @sl.tool
    def refund():
        raise Unprintable

    recording.expected_errors = 2
    with pytest.raises(Unprintable):
        sl.agent(lambda: refund())()

    assert recording.rows("SELECT failed, result FROM tool_calls") == [(True, "Unprintable")]


class Shop:
    @sl.tool
    def refund(self, database, order_id, api_key, tenant="t1"):
        return "ok"


@pytest.mark.parametrize(
    ("decision", "offered", "recorded"),
    [
        (calls(("refund", {"order_id": "A1"})), [], {"order_id": "A1"}),
        (says("no call"), [schema("refund", "order_id")], {"order_id": "A1"}),
        (says("no call"), [], {"order_id": "A1", "tenant": "t2"}),
    ],
    ids=["asked for", "in the schema", "neither"],
)
def test_self_connections_and_injected_keys_are_not_recorded(
    recording, decision, offered, recorded
):
    @sl.agent
    def handle():
        scripted(decision)([user("x")], tools=offered)
        Shop().refund(sqlite3.connect(":memory:"), "A1", api_key="sk-secret", tenant="t2")

    handle()

    assert (
        json.loads(recording.spans("execute")[0].attributes["gen_ai.tool.call.arguments"])
        == recorded
    )


def test_parallel_calls_of_one_tool_get_their_own_requests_in_any_order(recording):
    class Order(pydantic.BaseModel):
        number: int

    lookup = sl.tool(lambda order: f"order {order.number}", name="lookup")

    @sl.agent
    def handle():
        scripted(calls(*[("lookup", {"number": number}) for number in (1, 2, 3)]))([user("x")])
        for number in (3, 1, 2):
            lookup(Order(number=number))

    handle()

    assert recording.rows(
        "SELECT arguments->>'number', result FROM tool_calls ORDER BY position"
    ) == [(str(number), f"order {number}") for number in (1, 2, 3)]


@pytest.mark.parametrize(
    "effect",
    [
        lambda action: "read" if action == "check" else "write",
        lambda arguments: "read" if arguments["action"] == "check" else "write",
        lambda **given: "read" if given["action"] == "check" else "write",
    ],
)
def test_an_effect_can_depend_on_the_arguments(recording, effect):
    ride = sl.tool(lambda action, to: "ok", name="ride", effect=effect)
    chat = scripted(
        *[calls(("ride", {"action": action, "to": "x"})) for action in ("check", "book")],
        says("ok"),
    )

    sl.agent(lambda: loop(chat, {"ride": ride}))()

    assert recording.rows("SELECT effect FROM tool_calls ORDER BY step") == [("read",), ("write",)]


def test_an_effect_function_that_fails_makes_a_write(recording):
    recording.expected_errors = 1
    assert sl.agent(lambda: sl.tool(lambda: "ok", effect=lambda: 1 / 0)())() == "ok"
    assert recording.rows("SELECT effect FROM tool_calls") == [("write",)]


def test_an_undecorated_tool_is_taken_from_the_request_and_the_next_prompt(recording):
    chat = scripted(calls(("plain", {"a": 1})), says("done"))
    sl.agent(lambda: loop(chat, {"plain": lambda a: "its result"}))()

    assert recording.rows("SELECT step, tool, result, failed, duration_s FROM tool_calls") == [
        (1, "plain", "its result", False, None)
    ]


def test_a_wrapped_client_inside_a_wrapped_function_is_one_step(recording):
    inner = scripted(calls(("plain", {})), says("done"))
    outer = sl.model(lambda messages: inner(messages))
    sl.agent(lambda: loop(outer, {"plain": lambda: "ok"}), breaker=sl.Breaker(max_repeats=1))()

    assert recording.rows("SELECT steps, tool_calls, status FROM runs") == [(2, 1, "ok")]


def test_credentials_in_a_request_are_never_recorded(recording):
    hosted = {"type": "mcp", "server_url": "https://mcp.example/SECRET", "authorization": "SECRET"}
    request = {
        "tools": [hosted],
        "extra_headers": {"x-key": "SECRET"},
        "user": "SECRET",
        "mcp_servers": [hosted],
    }

    sl.agent(lambda: scripted(says("ok"))([user("x")], **request))()

    assert "SECRET" not in "".join(span.to_json() for span in recording.spans())


def test_without_content_no_text_leaves_the_process(recording):
    recording.configure(capture_content=False)

    @sl.tool
    def refund(card):
        raise ValueError(card)

    with pytest.raises(ValueError, match="PRIVATE"):
        sl.agent(
            lambda: loop(
                scripted(calls(("refund", {"card": "PRIVATE"}))),
                {"refund": refund},
                message="PRIVATE",
            )
        )()

    assert "PRIVATE" not in "".join(span.to_json() for span in recording.spans())
    assert recording.rows("SELECT tool, arguments, failed FROM tool_calls") == [
        ("refund", None, True)
    ]


@pytest.mark.parametrize("given_as", ["variable", "argument"])
@pytest.mark.parametrize(
    ("value", "captured"),
    [(word, False) for word in ("0", "False", " off", "no", "NO_CONTENT", "event_only", "flase")]
    + [(word, True) for word in ("1", "true", "SPAN_ONLY", "span_and_event")],
)
def test_content_is_captured_only_on_a_clear_yes(recording, monkeypatch, given_as, value, captured):
    if given_as == "variable":
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", value)
    recording.configure(capture_content=value if given_as == "argument" else None)

    sl.agent(lambda: sl.tool(lambda: "PRIVATE")())()

    assert ("PRIVATE" in "".join(span.to_json() for span in recording.spans())) == captured


def test_without_content_other_instrumentation_keeps_only_its_metadata(recording):
    recording.configure(capture_content=False)
    metadata = {
        "openinference.span.kind": "LLM",
        "llm.model_name": "m",
        "llm.token_count.prompt": 7,
        "session.id": "chat-1",
        "shop.customer_id": "u-17",
        "mlflow.spanType": '"CHAT_MODEL"',
        "mlflow.chat.tokenUsage": '{"input_tokens": 7}',
    }
    content = ("input.value", "gen_ai.prompt.0.content", "tool.arguments.id", "url.full", "note")
    content += ("mlflow.spanInputs", "mlflow.spanOutputs", "mlflow.chat.messages")
    tracer = recording.provider.get_tracer("other")

    with (
        pytest.raises(ValueError, match="PRIVATE"),
        tracer.start_as_current_span("call", attributes=metadata) as span,
    ):
        span.set_attributes(dict.fromkeys(content, "PRIVATE"))
        span.add_event("the user said PRIVATE", {"content": "PRIVATE"})
        span.add_link(span.get_span_context(), {"why": "PRIVATE"})
        raise ValueError("PRIVATE")

    [sent] = recording.spans()
    assert "PRIVATE" not in sent.to_json()
    assert (dict(sent.attributes), sent.status.is_ok) == (metadata, False)
    assert [dict(event.attributes) for event in sent.events] == [{"exception.type": "ValueError"}]


@pytest.mark.parametrize(
    "reply",
    [
        calls(("look", {"for": "PRIVATE"})),
        {"role": "assistant", "content": "PRIVATE again. " * 500},
    ],
)
def test_without_content_a_trip_and_a_context_quote_nothing(recording, reply):
    recording.configure(capture_content=False)

    @sl.agent(breaker=sl.Breaker())
    def handle():
        sl.annotate(context={"customer": "PRIVATE"})
        loop(scripted(*[reply] * 99), {"look": sl.tool(lambda **_: "PRIVATE", name="look")})

    with pytest.raises(sl.BreakerTripped):
        handle()

    assert "PRIVATE" not in "".join(span.to_json() for span in recording.spans())
    assert recording.rows("SELECT status FROM runs") == [("tripped",)]


def test_switches_that_come_as_text_are_read_as_they_were_meant(recording):
    assert sl.Privacy(secrets=None, cards="", emails="ture", phones="false") == sl.Privacy(
        emails=True
    )

    for success in ("false", "True", "partly"):
        sl.agent(lambda said=success: sl.annotate(case=said, success=said))()

    outcomes = dict(recording.rows("SELECT case_id, success FROM runs"))
    assert outcomes == {"false": False, "True": True, "partly": None}


def test_a_dataclass_keeps_its_hidden_fields_hidden():
    @dataclasses.dataclass
    class Account:
        name: str
        key: str = dataclasses.field(repr=False)

    assert Snapshot().json(Account("a", "secret")) == '{"name":"a"}'


def test_a_value_that_doubles_at_each_level_is_cut_in_bounded_space():
    value = ["leaf"]
    for _ in range(60):
        value = [value, value]
    assert len(Snapshot(10_000).json(value)) < 50_000


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(JSON)
def test_plain_data_is_recorded_exactly(value):
    snapshot = Snapshot()
    assert json.loads(snapshot.json(value)) == value
    assert not snapshot.cut


def test_credentials_nested_in_injected_objects_and_results_are_left_out(recording):
    @dataclasses.dataclass
    class Settings:
        region: str
        stripe_key: str

    class Account(pydantic.BaseModel):
        name: str
        digest: str = pydantic.Field(exclude=True)

    fetch = sl.tool(lambda **given: Account(name="a", digest="SECRET"), name="fetch")
    given = {"settings": Settings("us", "SECRET"), "headers": {"Authorization": "SECRET"}}
    sl.agent(lambda: fetch(**given, github_token="SECRET", page_token="2"))()

    assert recording.rows("SELECT arguments, result FROM tool_calls") == [
        ('{"settings":{"region":"us"},"headers":{},"page_token":"2"}', '{"name":"a"}')
    ]


def test_a_tool_that_calls_another_does_not_take_its_request(recording):
    get = sl.tool(lambda order: f"order {order}", name="get")
    refund = sl.tool(lambda order: get(order) and "refunded", name="refund")
    chat = scripted(calls(("refund", {"order": "A"}), ("get", {"order": "B"})), says("done"))

    sl.agent(lambda: loop(chat, {"get": get, "refund": refund}))()

    assert recording.rows(
        "SELECT tool, arguments->>'order', result FROM tool_calls ORDER BY position"
    ) == [
        ("refund", "A", "refunded"),
        ("get", "B", "order B"),
        ("get", "A", "order A"),
    ]


def test_raw_responses_and_long_numbers_are_read(recording, models):
    models.answer = lambda body: calls(("pay", {"account": 10**20}))
    asked = {"model": "m", "messages": [user("x")], "max_tokens": 9}

    @sl.agent
    def handle():
        sl.model(models.openai().chat.completions.with_raw_response.create)(**asked)
        sl.model(models.anthropic().messages.create)(**asked)

    handle()

    recorded = recording.rows("SELECT arguments FROM tool_calls")
    assert [json.loads(arguments) for (arguments,) in recorded] == [{"account": 10**20}] * 2
