"""What the errors of model providers mean."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shadowloop.formats.requests import EARLIER_REASONING
from shadowloop.formats.values import fields, items, text

_MAX_ERROR_DEPTH = 6
_ACCOUNT_ERROR = re.compile(
    r"API key (?:not valid|expired)|valid API key|credit balance is too low"
    r"|security token included in the request|(?:Bearer Token|Signature) (?:has )?expired"
    r"|specified (?:workspace )?API usage limits|signature we calculated|Invalid API Key format"
)
_MISSING_ROUTE = re.compile(
    r"^[\W\d]*$|not.?(?:found|allowed|implemented)|route|url|path|endpoint|operation|cannot post",
    re.IGNORECASE,
)
_DURATION = re.compile(r"(?:(\d{1,3})h)?(?:(\d{1,3})m(?!s))?(?:(\d{1,9}(?:\.\d+)?) ?(ms|s))?")
_RETRY_ADVICE = re.compile(r"(?:retry|try again) (?:in|after) (?=\d)", re.IGNORECASE)
# How Claude, Bedrock and Gemini refuse a feature, with the names that it is left out by.
_REFUSED_FEATURES = {
    r"`(?:redacted_)?thinking` blocks?|reasoning ?content|thought.signature": (EARLIER_REASONING,),
    r"cache_control|cachePoint|prompt caching": ("cache_control", "cachePoint"),
    r"anthropic.version|API version": ("anthropic-version",),
    r"anthropic-beta|beta flag": ("betas",),
}
_REFUSED_TRANSLATIONS = {
    r"output.?(?:config\.)?format|textFormat|outputConfig(?!\.effort)|structured output|strict"
    r"|grammar|schema is too complex|For '\w+' type": ("strict",),
    r"temperature": ("temperature",),
    r"top_?p": ("top_p",),
    r"effort": ("reasoning_effort",),
    r"tool_?choice": ("tool_choice",),
    r"stop_?sequences": ("stop",),
    r"max_tokens: \d+ >|maximum tokens you requested": ("max_tokens", "max_completion_tokens"),
}


def error_text(error: object) -> str:
    """Return the message in an error's body, or "" if it has none.

    Gemini wraps the error in a list. Mistral and vLLM give pydantic's validation errors, whose
    `input` is left out.
    """
    location = ""
    for _ in range(_MAX_ERROR_DEPTH):
        if isinstance(error, str):
            return f"{error} ('{location}')" if location else error
        error_fields = fields(error)
        location = next(map(str, reversed(items(error_fields.get("loc")))), location)
        inner = [error_fields.get(key) for key in ("message", "Message", "msg", "error", "detail")]
        error = next(filter(None, [*inner, *items(error)]), None)
    return ""


def refused_parameter(error: object, sent: Collection[str]) -> str | None:
    """Return the parameter among `sent` that the error is about, if there is one."""
    named = (text(_inner(error).get("param")) or "").partition(".")[0]
    # OpenAI and Gemini quote the name. Anthropic begins with it.
    quoted = re.findall(r"""(?:['"`]|^)(\w+)[.:'"`]""", error_text(error))
    return next((name for name in (named, *quoted) if name in sent), None)


def refused_features(error: object, *, is_translated: bool) -> set[str]:
    """Return the names of what Claude, Bedrock or Gemini would answer without.

    Args:
        is_translated: Whether the request was recorded on another API. Its parameters then count
            too, since the agent could not take them along to this one.
    """
    message = error_text(error)
    tables = _REFUSED_FEATURES | (_REFUSED_TRANSLATIONS if is_translated else {})
    found = (
        names for said, names in tables.items() if re.search(rf"(?i)(?<![a-z])(?:{said})", message)
    )
    return {name for names in found for name in names}


def is_about_the_account(error: object) -> bool:
    """Return whether it tells of a wrong key or no credit, which can come as a 400 or a 429."""
    if "insufficient_quota" in (_inner(error).get("type"), _inner(error).get("code")):
        return True
    return _ACCOUNT_ERROR.search(error_text(error)) is not None


def asks_for_responses(error: object) -> bool:
    """Return whether it says that the model takes this request only in the Responses API."""
    return re.search(r"v1/responses|Responses API", error_text(error)) is not None


def is_unknown_field(error: object) -> bool:
    """Return whether it refuses a field as such, and not the field's value."""
    pattern = r"unsupported parameter|not supported|unrecognized|unknown|not permitted"
    return re.search(pattern, error_text(error), re.IGNORECASE) is not None


def is_missing_route(error: object) -> bool:
    """Return whether a 404 is about the request's path, and not about its model."""
    return not mentions(error, "model") and bool(_MISSING_ROUTE.search(error_text(error)))


def is_too_large(error: object) -> bool:
    """Return whether a 429 is for one request that is larger than a whole minute's allowance."""
    return error_text(error).startswith("Request too large")


def retry_delay_s(error: object) -> float:
    """Return the wait that the body asks for, in Gemini's `retryDelay` or in words, or else 0."""
    details = items(_inner(error).get("details"))
    durations = [text(fields(detail).get("retryDelay")) for detail in details]
    durations += _RETRY_ADVICE.split(error_text(error))[1:]
    found = _DURATION.match(next(filter(None, durations), ""))
    hours, minutes, rest, unit = found.groups("0") if found else "0000"
    return 3600 * int(hours) + 60 * int(minutes) + float(rest) / (1000 if unit == "ms" else 1)


def embedded_error(response: Mapping[str, Any]) -> object:
    """Return the error in a 200 response, which a gateway sends before its provider fails."""
    choice = fields(next(iter(items(response.get("choices"))), None))
    return response.get("error") or choice.get("error")


def mentions(error: object, name: str) -> bool:
    """Return whether an error names a field, or the last part of its dotted path."""
    words = re.findall(r"\w+", f"{_inner(error).get('param')} {error_text(error)}")
    return _plain(name.rpartition(".")[2]) in map(_plain, words)


def _plain(name: str) -> str:
    """Return a name without what differs between snake case and camel case."""
    return name.replace("_", "").lower()


def _inner(error: object) -> Mapping[str, Any]:
    """Return the object that describes an error, from inside the body's list or wrapper."""
    outer = fields(next(iter(items(error)), error))
    return fields(outer.get("error")) or outer
