"""What a model API's error says, in the shapes that OpenAI and its imitators give one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shadowloop.records.formats.values import fields, items, text

_DEEPEST_WRAPPING = 6
_ACCOUNT = re.compile(r"API key (?:not valid|expired)|valid API key|credit balance is too low")
_DURATION = re.compile(r"(?:(\d{1,3})h)?(?:(\d{1,3})m(?!s))?(?:(\d{1,9}(?:\.\d+)?) ?(ms|s))?")
_ADVICE = re.compile(r"(?:retry|try again) (?:in|after) (?=\d)", re.IGNORECASE)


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


def is_about_the_account(error: object) -> bool:
    """Return whether it tells of a wrong key or no credit, which can come as a 400 or a 429."""
    if "insufficient_quota" in (fields(error).get("type"), fields(error).get("code")):
        return True
    return _ACCOUNT.search(error_text(error)) is not None


def is_too_large(error: object) -> bool:
    """Return whether a 429 is for one request that is larger than a whole minute's allowance."""
    return error_text(error).startswith("Request too large")


def retry_delay_s(error: object) -> float:
    """Return the wait that the body asks for, in Gemini's `retryDelay` or in words, or else 0."""
    outer = fields(next(iter(items(error)), error))
    details = items((fields(outer.get("error")) or outer).get("details"))
    written = [text(fields(each).get("retryDelay")) for each in details]
    written += _ADVICE.split(error_text(error))[1:]
    found = _DURATION.match(next(filter(None, written), ""))
    hours, minutes, rest, unit = found.groups("0") if found else "0000"
    return 3600 * int(hours) + 60 * int(minutes) + float(rest) / (1000 if unit == "ms" else 1)


def error_within(response: Mapping[str, Any]) -> object:
    """A gateway has sent its 200 before the provider behind it fails."""
    choice = fields(next(iter(items(response.get("choices"))), None))
    return response.get("error") or choice.get("error")
