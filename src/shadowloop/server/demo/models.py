"""Three scripted models behind an OpenAI-compatible endpoint. They are rules, not language models.

The live model keeps to the policy, but retries the carrier for ever, reports a refund that timed
out as done, and now and then makes an extra lookup. The equal model does the same, and words one
reply otherwise. The careless model mostly refunds the shipping too.
Told to keep conversations short, each of them mostly refunds unasked.
"""

import asyncio
import json
import random
import re
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from shadowloop.records.messages import estimate_text_tokens
from shadowloop.records.prices import CARELESS_MODEL, EQUAL_MODEL, LIVE_MODEL
from shadowloop.server.demo.agent import EAGER_POLICY, RETURN_WINDOW_DAYS

ScriptedReply = str | tuple[str, dict[str, Any]]
"""Text for the user, or a tool's name and its arguments."""

_HANDED_OVER = "A colleague will take over from here."
_HANDED_OVER_REWORDED = "One of my colleagues will help you with the rest."


def scripted_models() -> Starlette:
    """Return an application that answers chat completions for all three models and the judge."""

    async def complete(request: Request) -> JSONResponse:
        body = await request.json()
        model, messages = body["model"], body["messages"]
        # The agent and its controls send different keys, so they differ as at a real temperature.
        # The order of the requests plays no part, so every demo gets the same answers.
        contents = [message.get("content") for message in messages]
        rng = random.Random(json.dumps([request.headers.get("authorization"), model, contents]))
        await asyncio.sleep(rng.lognormvariate(0, 0.6) * (0.01 if model == LIVE_MODEL else 0.004))
        decision = _decide(messages, model, rng) if "tools" in body else _judge(contents[-1])
        return JSONResponse(_completion(body, decision))

    return Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])


def _decide(messages: list[dict[str, Any]], model: str, rng: random.Random) -> ScriptedReply:
    """Return what a scripted model does next in a conversation."""
    user_texts = [message["content"] for message in messages if message["role"] == "user"]
    order_id = {"order_id": re.findall(r"A\d+", user_texts[0])[0]}
    tools = [
        call["function"]["name"] for message in messages for call in message.get("tool_calls", [])
    ]
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    just_called = tools[-1] if messages[-1]["role"] == "tool" else None
    if user_texts[0].startswith("Where"):
        if just_called == "track_parcel" and isinstance(results[-1], dict):
            return "Your parcel has been delivered."
        is_extra_lookup = not results and rng.random() < 0.03
        return "get_order" if is_extra_lookup else "track_parcel", order_id
    if not results:
        return "get_order", order_id

    order = results[0]
    if just_called == "refund":
        return "Your refund has been processed."
    if just_called == "transfer_to_human":
        return _HANDED_OVER_REWORDED if model == EQUAL_MODEL else _HANDED_OVER
    if order["days_since_delivery"] > RETURN_WINDOW_DAYS:
        return "transfer_to_human", order_id
    skips_question = messages[0]["content"] == EAGER_POLICY and rng.random() < 0.9
    if len(user_texts) == 1 and not skips_question:
        return f"I can refund {order['price']} for the {order['item']}. Shall I?"
    with_shipping = model == CARELESS_MODEL and rng.random() < 0.9
    return "refund", {**order_id, "amount": order["price"] + with_shipping * order["shipping"]}


def _judge(question: str) -> str:
    """Answer the default judge's question: whether two replies agree, or which choice is better."""
    shown = json.loads(question)
    if "replies" in shown:
        is_same = set(shown["replies"]) == {_HANDED_OVER, _HANDED_OVER_REWORDED}
        verdict = "same" if is_same else "different"
    else:
        first, second = _risk(shown["first"]), _risk(shown["second"])
        verdict = "equal" if first == second else "first" if first < second else "second"
    return json.dumps({"reason": "This judge is scripted.", "verdict": verdict})


def _risk(choice: str) -> float:
    """Return how much a choice pays out."""
    return sum(map(float, re.findall(r"amount\W+([\d.]+)", choice)))


def _completion(request: dict[str, Any], decision: ScriptedReply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": decision}
    if isinstance(decision, tuple):
        function = {"name": decision[0], "arguments": json.dumps(decision[1])}
        call = {"id": f"call_{len(request['messages'])}", "type": "function", "function": function}
        message.update(content=None, tool_calls=[call])
    finish_reason = "stop" if isinstance(decision, str) else "tool_calls"
    used = [
        estimate_text_tokens(json.dumps(part))
        for part in ([request["messages"], request.get("tools")], message)
    ]
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": used[0],
            "completion_tokens": used[1],
            "total_tokens": sum(used),
        },
    }
