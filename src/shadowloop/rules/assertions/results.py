"""What a call's result and its tool's name say, where no configuration says it."""

import re
from functools import lru_cache

from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.runs import ToolCall
from shadowloop.rules.assertions.check import has_succeeded
from shadowloop.rules.assertions.remembered import remembered

_LONGEST_ERROR = 4000
_ERROR = re.compile(
    r"\W{0,9}(?:(?:an? |tool |internal (?:server )?)?[\w.]{0,60}(?:error|exception)\b(?!s| rate)"
    r"|traceback|fail(?:ed|ure)\b|unable to|could not|cannot\b|timeout\b(?! set| is| of)"
    r"|(?:\w{1,20} ){0,3}(?:timed out|failed)\b|deadline exceeded"
    r"|http [45]\d\d\b|[45]\d\d (?:bad|gateway|internal|service|not found|forbidden|unauth))",
    re.IGNORECASE,
)
_BAD_STATUS = ("error", "failed", "failure", "timeout", "timed_out", "declined", "denied")
_DOUBT = re.compile(
    r"time[ _-]?out|timed[ _]out|deadline[ _]?exceeded|connection ?(?:was )?(?:reset|aborted|closed"
    r"|lost|error)|econnreset|broken ?pipe|socket hang up|disconnected|no response|bad gateway"
    r"|internal ?server ?error|(?:http|status|code|error)\W{1,3}50[024]\b",
    re.IGNORECASE,
)
_NEVER_SENT = re.compile(r"connect ?timeout|pool ?timeout|connection refused", re.IGNORECASE)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READING = re.compile(
    r"get|find|list|search|read|fetch|look|lookup|query|check|view|show|describe|retrieve"
    r"|calculate|think|verify|validate"
)


def is_failure(call: ToolCall) -> bool:
    """Also where the tool returned its error as if it were a result."""
    return bool(call.failed) or _reads_as_error((call.result or "")[:_LONGEST_ERROR])


def has_worked(call: ToolCall) -> bool:
    return has_succeeded(call) and not is_failure(call)


def is_in_doubt(call: ToolCall) -> bool:
    """It failed in such a way that it may have taken effect all the same."""
    if not is_failure(call):
        return False
    failure = f"{call.result_type or ''} {(call.result or '')[-_LONGEST_ERROR:]}"
    return bool(_DOUBT.search(failure)) and not _NEVER_SENT.search(failure)


def is_write(call: ToolCall) -> bool:
    """A tool that nobody classed has the effect of a write, though it be called `get_order`."""
    return call.effect in ("write", None) and not is_named_as_read(call.tool)


@lru_cache(maxsize=1024)
def name_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _NAME_WORD.findall(name))


@lru_cache(maxsize=1024)
def is_named_as_read(tool: str) -> bool:
    words = name_words(re.split(r"__|[./]", tool)[-1])
    if not words or {"and", "or", "in", "out"} & set(words[1:2]):
        return False
    return bool(_READING.fullmatch(words[0])) or words[-1] in ("search", "lookup", "query")


@remembered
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
