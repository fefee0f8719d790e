"""Tool-call ids that a model takes, in place of those that another one wrote."""

import re
from collections.abc import Sequence
from typing import Any

from shadowloop.records.ids import derive_id

# By the model's name, since gateways and local servers pass each maker's rule on.
_TAKEN = (
    (re.compile(r"[sx]tral"), re.compile(r"[A-Za-z0-9]{9}")),
    (re.compile(r"claude"), re.compile(r"[A-Za-z0-9_-]+")),
    (re.compile(r"gpt|\bo\d"), re.compile(r".{1,40}")),
)
_TAKEN_BY_ALL = 9  # letters and digits


def with_fitting_ids(messages: Sequence[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    """An id that fits is kept: some models read their own."""
    taken = next((ids for models, ids in _TAKEN if models.search(model.lower())), None)
    if taken is None:
        return list(messages)

    def fitting(call_id: str) -> str:
        return call_id if taken.fullmatch(call_id) else derive_id(call_id)[:_TAKEN_BY_ALL]

    def refitted(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            calls = [call | {"id": fitting(call["id"])} for call in message["tool_calls"]]
            return message | {"tool_calls": calls}
        if "tool_call_id" in message:
            return message | {"tool_call_id": fitting(message["tool_call_id"])}
        return message

    return [refitted(message) for message in messages]
