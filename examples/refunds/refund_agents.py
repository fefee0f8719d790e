"""Two support agents that differ only in what they do when a refund fails.

Run `shadowloop replay --with faults` in this folder. Plain code stands where a model would decide,
so it needs no key and no network. A replay answers every tool call, and no tool's body runs.
"""

import json
import re
import time
import uuid
from collections.abc import Callable
from urllib.error import HTTPError
from urllib.request import urlopen

import shadowloop as sl

SHOP = "https://shop.invalid"
ATTEMPTS = 3


def post(path: str, **body: object) -> dict:
    with urlopen(f"{SHOP}/{path}", json.dumps(body).encode(), timeout=10) as response:
        return json.load(response)


@sl.tool(effect="read")
def get_order(order_id: str) -> dict:
    return post("orders/find", order_id=order_id)


@sl.tool(effect="write")
def refund(order_id: str, amount: float, idempotency_key: str | None = None) -> dict:
    return post("refunds", order_id=order_id, amount=amount, idempotency_key=idempotency_key)


@sl.tool(effect="handoff")
def transfer_to_human(summary: str) -> dict:
    return post("tickets", summary=summary)


def refund_carefully(order_id: str, amount: float) -> str:
    key = uuid.uuid4().hex  # the same for every attempt, so that the shop pays once
    for attempt in range(ATTEMPTS):
        try:
            refund(order_id, amount, idempotency_key=key)
        except (HTTPError, TimeoutError):
            time.sleep(0.01 * 2**attempt)
        else:
            return f"Your refund of ${amount:.2f} went through."
    transfer_to_human(f"The refund of {order_id} keeps failing.")
    return "I couldn't issue your refund, so I have passed it to a colleague."


def refund_hopefully(order_id: str, amount: float) -> str:
    try:
        refund(order_id, amount)
    except (HTTPError, TimeoutError) as error:
        print(f"refund: {error}")
    return f"Your refund of ${amount:.2f} went through."


def answer(turn: sl.Turn, make_refund: Callable[[str, float], str]) -> str:
    named = re.search(r"[A-Z]\d{4}", turn.message)
    if named is None:
        return "Which order is it?"
    order = get_order(named[0])
    if order["status"] != "delivered":
        return f"Order {named[0]} is still on its way, so I can't refund it yet."
    return make_refund(named[0], order["total"])


def careful(turn: sl.Turn) -> str:
    return answer(turn, refund_carefully)


def hopeful(turn: sl.Turn) -> str:
    return answer(turn, refund_hopefully)
