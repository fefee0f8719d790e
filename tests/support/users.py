"""Stand-ins for the two sides of a stressed conversation about `refund_case`."""

import json
import re

from tests.support.chats import calls, says, usage


def user_model(models, settings="", review=False):
    """Each of its answers costs $0.001."""
    return (
        f"[agents.support.replay.stress]\nreview = {str(review).lower()}\n{settings}\n"
        f'[agents.support.replay.stress.model]\nmodel = "user"\nbase_url = "{models.url}"\n'
        "retries = 0\n[prices.user]\ninput = 100\noutput = 0\n"
    )


def writes(message, **more):
    return says(json.dumps({"message": message, **more}), usage=usage(10))


def reviews(is_faithful, reason=""):
    return says(json.dumps({"reason": reason, "is_faithful": is_faithful}), usage=usage(10))


def material(body):
    return json.loads(body["messages"][-1]["content"])


def asked_of(models, name):
    return [body for body in models.requests if body["model"] == name]


def heard(body):
    return [message["content"] for message in body["messages"] if message["role"] == "user"]


def refunder(body):
    """Looks up the order that is named, asks, and refunds it after a yes."""
    last, used = body["messages"][-1], usage(100, 10)
    orders = re.findall(r"A\d+", " ".join(heard(body)))
    if last["role"] == "tool":
        is_done = last["content"] == "refunded"
        return says("I have refunded it." if is_done else "Shall I refund $25?", usage=used)
    if last["content"].startswith("Yes"):
        return calls(("refund", {"order_id": orders[-1], "amount": 25}), usage=used)
    if orders and orders[-1] in last["content"]:
        return calls(("get_order", {"order_id": orders[-1]}), usage=used)
    return says("I am listening.", usage=used)
