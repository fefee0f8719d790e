"""Heuristics that tell whether a tool call worked, and whether it wrote anything."""

import re
from functools import lru_cache

from shadowloop.formats.values import fields, parse_json
from shadowloop.records.runs import ToolCall
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import name_words

_MAX_ERROR_CHARS = 4000
# A result that starts like this is an error message.
_ERROR = re.compile(
    r"\W{0,9}(?:(?:an? |tool |internal (?:server )?)?[\w.]{0,60}(?:error|exception)\b(?!s| rate)"
    r"|traceback|fail(?:ed|ure)\b|unable to|could not|cannot\b|timeout\b(?! set| is| of)"
    r"|(?:\w{1,20} ){0,3}(?:timed out|failed)\b|deadline exceeded"
    r"|http [45]\d\d\b|[45]\d\d (?:bad|gateway|internal|service|not found|forbidden|unauth))",
    re.IGNORECASE,
)
_BAD_STATUS = ("error", "failed", "failure", "timeout", "timed_out", "declined", "denied")
# After these failures the request may have reached the server, unless `_NEVER_SENT` matches too.
_UNCERTAIN_FAILURE = re.compile(
    r"time[ _-]?out|timed[ _]out|deadline[ _]?exceeded|connection ?(?:was )?(?:reset|aborted|closed"
    r"|lost|error)|econnreset|broken ?pipe|socket hang up|disconnected|no response|bad gateway"
    r"|internal ?server ?error|(?:http|status|code|error)\W{1,3}50[024]\b",
    re.IGNORECASE,
)
_NEVER_SENT = re.compile(r"connect ?timeout|pool ?timeout|connection refused", re.IGNORECASE)
_READ_VERB = re.compile(
    r"get|find|list|search|read|fetch|look|lookup|query|check|view|show|describe|retrieve"
    r"|calculate|think|verify|validate"
)


def has_succeeded(call: ToolCall) -> bool:
    """Return whether a call was made and was not marked as failed or paused.

    A call whose outcome was not recorded counts as a success. A run-mode shadow's call is never
    executed, and succeeds if it was answered.
    """
    was_made = call.executed is not False or call.answer not in (None, "none")
    return was_made and not call.failed and not call.paused


def is_failure(call: ToolCall) -> bool:
    """Return whether a call failed, or returned an error message as if it were a result."""
    return bool(call.failed) or _reads_as_error((call.result or "")[:_MAX_ERROR_CHARS])


def has_worked(call: ToolCall) -> bool:
    """Return whether a call succeeded, and its result does not read as an error."""
    return has_succeeded(call) and not is_failure(call)


def has_uncertain_outcome(call: ToolCall) -> bool:
    """Return whether a call failed in a way that may have taken effect, such as a timeout."""
    if not is_failure(call):
        return False
    failure = f"{call.result_type or ''} {(call.result or '')[-_MAX_ERROR_CHARS:]}"
    return bool(_UNCERTAIN_FAILURE.search(failure)) and not _NEVER_SENT.search(failure)


def is_write(call: ToolCall) -> bool:
    """Return whether a call probably changes something.

    A tool with no declared effect counts as a write elsewhere. Here a name like `get_order`
    overrules that default.
    """
    return call.effect in ("write", None) and not is_named_as_read(call.tool)


@lru_cache(maxsize=1024)
def is_named_as_read(tool: str) -> bool:
    """Return whether a tool's name says that it only reads, as `get_order` does."""
    words = name_words(re.split(r"__|[./]", tool)[-1])
    if not words or {"and", "or", "in", "out"} & set(words[1:2]):
        return False
    return bool(_READ_VERB.fullmatch(words[0])) or words[-1] in ("search", "lookup", "query")


@cache_by_text
def _reads_as_error(result: str) -> bool:
    if not result.lstrip().startswith(("{", "[")):
        return _ERROR.match(result) is not None
    body = fields(parse_json(result))
    code = body.get("status_code", body.get("status"))
    return (
        bool(body.get("error") or body.get("errors"))
        or any(body.get(name) is False for name in ("ok", "success"))
        or str(code).lower() in _BAD_STATUS
        or (isinstance(code, int) and 400 <= code < 600)
    )
