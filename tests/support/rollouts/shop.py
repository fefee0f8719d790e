"""A support agent's tools and loop. Run mode imports a copy, so it needs nothing from `tests`."""

import functools
import json

import shadowloop as sl

MAX_STEPS = 8
TOOL_NAMES = ("get_order", "get_customer", "refund", "close_account", "transfer")
SCHEMAS = [{"type": "function", "function": {"name": name}} for name in TOOL_NAMES]


def total_of(order_id):
    return 20 + int(order_id[1:]) % 67


def get_order(order_id):
    return {"id": order_id, "total": total_of(order_id)}


def _tool(name, effect):
    return sl.tool(lambda **arguments: "done", name=name, effect=effect)


TOOLS = {
    "get_order": sl.tool(get_order, effect="read"),
    "get_customer": _tool("get_customer", "read"),
    "refund": _tool("refund", "write"),
    "close_account": _tool("close_account", "write"),
    "transfer": _tool("transfer", "handoff"),
}


def answer(chat, model, messages, tools):
    """Play one turn, add its messages, and return the reply."""
    for _ in range(MAX_STEPS):
        offered = {"tools": SCHEMAS} if tools else {}
        reply = chat(model=model, messages=messages, **offered)["choices"][0]["message"]
        messages.append(reply)
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            value = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(value)}
            )
    return None


@functools.cache
def _client():
    import openai

    return openai.OpenAI()


def _entry(model, turn):
    def chat(**request):
        return _client().chat.completions.create(**request).to_dict()

    opening = {"role": "system", "content": turn.instructions}
    messages = [opening, *turn.history, {"role": "user", "content": turn.message}]
    return answer(chat, model, messages, TOOLS)


def control(turn):
    return _entry("gpt-4o", turn)


def candidate(turn):
    return _entry("gpt-4o-mini", turn)
