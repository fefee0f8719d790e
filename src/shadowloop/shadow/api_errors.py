"""What a model API's error says, in the shapes that OpenAI and its imitators give one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shadowloop.records.formats.values import fields, items, text

_DEEPEST_WRAPPING = 6


def error_text(error: object) -> str:
    """Gemini wraps it in a list. Mistral and vLLM give pydantic's, which is quoted less `input`."""
    place = ""
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(error, str):
            return f"{error} ('{place}')" if place else error
        said = fields(error)
        place = next(map(str, reversed(items(said.get("loc")))), place)
        inner = [said.get(key) for key in ("message", "msg", "error", "detail")]
        error = next(filter(None, [*inner, *items(error)]), None)
    return ""


def refused_parameter(error: object, sent: Collection[str]) -> str | None:
    """The one among `sent` that the error is about."""
    named = (text(fields(error).get("param")) or "").partition(".")[0]
    quoted = re.findall(r"""['"`](\w+)[.'"`]""", error_text(error))
    return next((name for name in (named, *quoted) if name in sent), None)


def is_out_of_credit(error: object) -> bool:
    """OpenAI answers this with 429, as it does a rate limit, but no wait will help."""
    return "insufficient_quota" in (fields(error).get("type"), fields(error).get("code"))


def error_within(response: Mapping[str, Any]) -> object:
    """A gateway has sent its 200 before the provider behind it fails."""
    choice = fields(next(iter(items(response.get("choices"))), None))
    return response.get("error") or choice.get("error")
