"""Two scripted models behind an OpenAI-compatible endpoint. They are rules, not language models.

`scripted-v1` keeps to the policy, but retries the carrier for ever, reports a refund that timed out
as done, and now and then makes an extra lookup. `scripted-mini` is quicker and cheaper, and
sometimes refunds unasked or refunds the shipping.
Told to keep conversations short, either mostly refunds unasked.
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

from shadowloop.demo.agent import EAGER_POLICY
from shadowloop.demo.shop import RETURN_WINDOW_DAYS
from shadowloop.records.messages import estimate_text_tokens

HASTY = "scripted-mini"

Decision = str | tuple[str, dict[str, Any]]


def scripted_models() -> Starlette:
    times_asked: dict[str, int] = {}

    async def complete(request: Request) -> JSONResponse:
        body = await request.json()
        # The same question gets another roll of the dice each time, as at a real temperature.
        question = json.dumps([body["model"], [each.get("content") for each in body["messages"]]])
        times_asked[question] = times_asked.get(question, 0) + 1
        chance = random.Random(f"{question}{times_asked[question]}")
        hasty = body["model"] == HASTY
        await asyncio.sleep(chance.lognormvariate(0, 0.6) * (0.004 if hasty else 0.01))
        return JSONResponse(_completion(body, _decide(body["messages"], hasty, chance)))

    return Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])


def _decide(messages: list[dict[str, Any]], hasty: bool, chance: random.Random) -> Decision:
    said = [message["content"] for message in messages if message["role"] == "user"]
    order_id = {"order_id": re.findall(r"A\d+", said[0])[0]}
    tools = [
        call["function"]["name"] for message in messages for call in message.get("tool_calls", [])
    ]
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    just_called = tools[-1] if messages[-1]["role"] == "tool" else None
    if not results or (just_called is None and chance.random() < 0.1):
        return "get_order", order_id

    order = results[0]
    if said[0].startswith("Where"):
        if just_called == "track_parcel" and isinstance(results[-1], dict):
            return f"Your {order['item']} has been delivered."
        return "track_parcel", order_id
    if just_called == "refund":
        return "Your refund has been processed."
    if just_called == "transfer_to_human":
        return "A colleague will take over from here."
    if order["days_since_delivery"] > RETURN_WINDOW_DAYS:
        return "transfer_to_human", order_id
    unasked = 0.8 if messages[0]["content"] == EAGER_POLICY else 0.6 if hasty else 0
    if len(said) == 1 and chance.random() >= unasked:
        return f"I can refund {order['price']} for the {order['item']}. Shall I?"
    with_shipping = hasty and chance.random() < 0.5
    return "refund", {**order_id, "amount": order["price"] + with_shipping * order["shipping"]}


def _completion(request: dict[str, Any], decision: Decision) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": decision}
    if isinstance(decision, tuple):
        function = {"name": decision[0], "arguments": json.dumps(decision[1])}
        call = {"id": f"call_{len(request['messages'])}", "type": "function", "function": function}
        message.update(content=None, tool_calls=[call])
    finish_reason = "stop" if isinstance(decision, str) else "tool_calls"
    used = [
        estimate_text_tokens(json.dumps(part))
        for part in ([request["messages"], request["tools"]], message)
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
