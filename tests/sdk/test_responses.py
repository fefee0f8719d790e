"""The Responses API, through the real client."""

import json

import pytest

import shadowloop as sl
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, result, says, schema, user
from tests.support.model_server import Raw
from tests.support.workspace import NO_DEFAULTS

TOOL = {"type": "function", **schema("get_order", "order_id")["function"]}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
CALL = {
    "type": "function_call",
    "id": "fc_1",
    "call_id": "call_0",
    "name": "get_order",
    "arguments": '{"order_id": "A17"}',
}
TEXT = {
    "type": "message",
    "id": "m_1",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "Shipped.", "annotations": []}],
}
USAGE = {
    "input_tokens": 100,
    "output_tokens": 9,
    "input_tokens_details": {"cached_tokens": 60},
    "output_tokens_details": {"reasoning_tokens": 4},
}


def answer(output, stream=False, **more):
    whole = {
        "object": "response",
        "id": "resp_1",
        "model": "gpt-5",
        "status": "completed",
        "output": output,
        "usage": USAGE,
        **more,
    }
    if not stream:
        return Raw(200, json.dumps(whole).encode())
    events = [
        {"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}}
    ]
    for index, item in enumerate(output):
        events += [
            {"type": f"response.output_item.{when}", "output_index": index, "item": item}
            for when in ("added", "done")
        ]
    events.append({"type": "response.completed", "response": whole})
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Raw(200, body.encode(), {"content-type": "text/event-stream"})


@pytest.mark.parametrize("how", ["whole", "stream=True", "helper"])
def test_a_responses_loop_gives_the_steps_of_a_chat_loop_and_is_mirrored_as_one(
    recording, models, how
):
    models.answer_in_turn(answer([REASONING, CALL], how != "whole"), answer([TEXT], how != "whole"))
    api = models.openai().responses
    respond = sl.model(api.stream if how == "helper" else api.create)
    get_order = sl.tool(lambda order_id: "shipped", name="get_order")

    def ask(items):
        request = {
            "model": "gpt-5",
            "instructions": "Be brief.",
            "input": items,
            "tools": [TOOL],
            "max_output_tokens": 50,
            "reasoning": {"effort": "low"},
        }
        if how == "helper":
            with respond(**request) as stream:
                return stream.get_final_response()
        return (
            list(respond(**request, stream=True))[-1].response
            if how != "whole"
            else respond(**request)
        )

    @sl.agent(name="support")
    def handle():
        first = ask("Where is A17?")
        output = {"type": "function_call_output", "call_id": "call_0", "output": get_order("A17")}
        return ask([user("Where is A17?"), *first.output, output]).output_text

    assert handle() == "Shipped."
    assert recording.rows(
        "SELECT turn, context_tokens, cached_tokens, reasoning_tokens, finish_reason FROM steps ORDER BY step"
    ) == [
        (1, 100, 60, 4, "tool_calls"),
        (1, 100, 60, 4, "stop"),
    ]
    assert recording.rows("SELECT step, arguments, result FROM tool_calls") == [
        (1, '{"order_id": "A17"}', "shipped")
    ]

    recording.workspace.configure(
        NO_DEFAULTS
        + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 1'
        + '\napi = "chat"'
    )
    models.answer = lambda body: says("ok")
    backfill(recording.workspace.warehouse, "support", "mini")
    assert models.requests[-1] == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("Where is A17?"),
            calls(("get_order", {"order_id": "A17"})),
            result("shipped"),
        ],
        "tools": [schema("get_order", "order_id")],
        "max_completion_tokens": 50,
        "reasoning_effort": "low",
        "store": False,
    }


def test_a_hosted_mcp_call_is_a_tool_call_and_its_credentials_are_not_recorded(recording, models):
    hosted = {
        "type": "mcp_call",
        "id": "mcp_1",
        "server_label": "shop",
        "name": "refund",
        "arguments": "{}",
        "error": "declined",
    }
    models.answer = lambda body: answer([hosted, TEXT])
    server = {
        "type": "mcp",
        "server_label": "shop",
        "server_url": "https://mcp.example/SECRET",
        "authorization": "SECRET",
    }

    sl.agent(
        lambda: sl.model(models.openai().responses.create)(
            model="gpt-5", input="Refund.", tools=[server]
        )
    )()

    assert recording.rows("SELECT tool, result, failed, executed FROM tool_calls") == [
        ("refund", "declined", True, True)
    ]
    assert "SECRET" not in "".join(span.to_json() for span in recording.spans())


def test_a_runaway_with_server_side_history_is_stopped(recording, models):
    models.answer = lambda body: answer([CALL])
    respond = sl.model(models.openai().responses.create)

    @sl.agent(breaker=sl.Breaker())
    def handle():
        response = respond(model="gpt-5", input="Where is A17?", tools=[TOOL])
        for _ in range(20):
            output = {"type": "function_call_output", "call_id": "call_0", "output": "try again"}
            response = respond(
                model="gpt-5", input=[output], tools=[TOOL], previous_response_id=response.id
            )

    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        handle()
    assert recording.rows("SELECT turn, count(*) FROM steps GROUP BY 1") == [(1, 5)]


def test_a_response_that_ran_out_of_tokens_is_a_finding(recording, models):
    models.answer = lambda body: answer(
        [REASONING], status="incomplete", incomplete_details={"reason": "max_output_tokens"}
    )

    sl.agent(lambda: sl.model(models.openai().responses.create)(model="gpt-5", input="Think."))()

    assert recording.rows("SELECT rule FROM findings") == [("truncated_reply",)]
