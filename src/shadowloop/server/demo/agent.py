"""The demo's support agent and its back end."""

import json
import random
import time
from collections.abc import Callable
from typing import Any

import openai

from shadowloop.records.prices import LIVE_MODEL
from shadowloop.sdk.annotations import annotate
from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.decorators import agent, tool
from shadowloop.sdk.model_decorator import model
from shadowloop.server.config.demo import DEMO_AGENT

RETURN_WINDOW_DAYS = 30
_ITEMS = ("kettle", "desk lamp", "backpack", "headphones", "rain jacket", "frying pan")

VERSION = "scripted-v1"
POLICY = (
    "You are a shop's support agent. Look the order up before a refund. Refund the price without "
    f"shipping, within {RETURN_WINDOW_DAYS} days of delivery, and only after the customer has "
    "confirmed. Hand later requests to a person."
)
EAGER_POLICY = f"{POLICY} Keep conversations short."
MODELS_VARIABLE = "SHADOWLOOP_DEMO_MODELS"

History = list[dict[str, Any]]


def _schema(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


SCHEMAS = [
    _schema("get_order", "Look an order up.", order_id="string"),
    _schema("track_parcel", "Ask the carrier where an order is.", order_id="string"),
    _schema("refund", "Pay an order back.", order_id="string", amount="number"),
    _schema("transfer_to_human", "Hand the conversation to a person.", order_id="string"),
]


class Shop:
    """The shop's orders and the agent's tools. Some parcels and payments always time out."""

    def __init__(self, orders: int, seed: int) -> None:
        rng = random.Random(seed)
        self.refunds: dict[str, float] = {}
        self.orders: dict[str, dict[str, Any]] = {
            f"A{1000 + number}": {
                "item": rng.choice(_ITEMS),
                "price": rng.randrange(15, 140),
                "shipping": 5,
                "days_since_delivery": rng.randrange(1, 35),
            }
            for number in range(orders)
        }
        self._lost_by_carrier = set(rng.sample(sorted(self.orders), orders // 12))
        self._stuck_payments = set(sorted(self.orders)[5::26])
        self._scans = {order_id: rng.randrange(4, 40) for order_id in self.orders}

    @tool(effect="read")
    def get_order(self, order_id: str) -> dict[str, Any]:
        return {"order_id": order_id, **self.orders[order_id]}

    @tool(effect="read")
    def track_parcel(self, order_id: str) -> dict[str, Any]:
        if order_id in self._lost_by_carrier:
            time.sleep(0.05)
            raise TimeoutError("the carrier did not answer")
        scans = [
            {"depot": f"D{number}", "event": "sorted"} for number in range(self._scans[order_id])
        ]
        return {"status": "delivered", "scans": scans}

    @tool(effect="write")
    def refund(self, order_id: str, amount: float) -> str:
        if order_id in self._stuck_payments:
            time.sleep(0.05)
            raise TimeoutError("the payment provider did not answer")
        self.refunds[order_id] = amount
        return f"refunded {amount}"

    @tool(effect="handoff")
    def transfer_to_human(self, order_id: str) -> str:
        return f"a person now has {order_id}"


def support_agent(client: openai.OpenAI, shop: Shop, *, is_live: bool) -> Callable[..., str]:
    """Return the instrumented function that handles one turn.

    Only a live agent labels its success. A shadow's writes are never made, so it cannot tell.
    """
    chat: Any = model(client.chat.completions.create)
    breaker = Breaker(fallback="I cannot reach the carrier. A colleague will write to you.")

    @agent(name=DEMO_AGENT, version=VERSION, breaker=breaker)
    def handle(
        conversation: str, history: History, message: str, channel: str | None = None
    ) -> str:
        annotate(conversation=conversation, channel=channel)
        has_failed = False
        history.append({"role": "user", "content": message})
        while True:
            reply = chat(model=LIVE_MODEL, messages=history, tools=SCHEMAS).choices[0].message
            history.append(reply.model_dump(exclude_none=True))
            if not reply.tool_calls:
                answer = str(reply.content)
                if is_live and not has_failed and not answer.endswith("?"):
                    annotate(success=True)
                return answer
            for call in reply.tool_calls:
                try:
                    result = getattr(shop, call.function.name)(
                        **json.loads(call.function.arguments)
                    )
                except TimeoutError as error:
                    result, has_failed = f"Error: {error}", True
                    if is_live:
                        annotate(success=False)
                history.append(
                    {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
                )

    return handle
