"""Tool calls that one model wrote, in the form that another one takes as its history."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from shadowloop.records.ids import derive_id

# By the model's name, since gateways and local servers pass each maker's rule on.
_IDS_TAKEN = (
    (re.compile(r"[sx]tral"), re.compile(r"[A-Za-z0-9]{9}")),
    (re.compile(r"claude"), re.compile(r"[A-Za-z0-9_-]+")),
    (re.compile(r"gpt|\bo\d"), re.compile(r".{1,40}")),
)
_TAKEN_BY_ALL = 9  # letters and digits
# These refuse a call that comes without the reasoning behind it, unless it says that it has none.
_UNSIGNED_FOR_GOOGLE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DEEPSEEK = "api.deepseek.com"


def fitted(messages: Iterable[dict[str, Any]], model: str, url: str) -> Iterator[dict[str, Any]]:
    host = urlsplit(url).hostname or ""
    is_gemini = host.endswith(".googleapis.com") and "gemini" in model
    for message in messages:
        more: dict[str, Any] = {}
        if "tool_call_id" in message:
            more["tool_call_id"] = _fitting_id(message["tool_call_id"], model)
        if calls := message.get("tool_calls"):
            more["tool_calls"] = [call | {"id": _fitting_id(call["id"], model)} for call in calls]
            if is_gemini:
                more["tool_calls"][0]["extra_content"] = _UNSIGNED_FOR_GOOGLE
        if host == _DEEPSEEK and message["role"] == "assistant":
            more["reasoning_content"] = ""
        yield message | more


def _fitting_id(call_id: str, model: str) -> str:
    """An id that fits is kept: some models read their own."""
    taken = next((ids for models, ids in _IDS_TAKEN if models.search(model.lower())), None)
    fits = taken is None or taken.fullmatch(call_id)
    return call_id if fits else derive_id(call_id)[:_TAKEN_BY_ALL]
