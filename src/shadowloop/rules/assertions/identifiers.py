"""Readers of identifiers and tool results, which several assertions share."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar, TypeVarTuple

from shadowloop.formats.values import fields, leaves, parse_json
from shadowloop.records.privacy import MASK
from shadowloop.records.runs import ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import has_succeeded
from shadowloop.rules.masking.patterns import EMAIL, card_shaped

_MAX_CHARACTERS = 2_000_000  # for each function
_ENTRY_CHARACTERS = 200

Reading = TypeVar("Reading")
Texts = TypeVarTuple("Texts")


def cached(read: Callable[[*Texts], Reading]) -> Callable[[*Texts], Reading]:
    """Like `lru_cache`, but bounded by the size of the texts, of which one may be megabytes."""
    known: dict[tuple[*Texts], Reading] = {}
    size = 0

    @functools.wraps(read)
    def recall(*texts: *Texts) -> Reading:
        nonlocal size
        reading = known.get(texts)
        if reading is not None:
            return reading
        reading = read(*texts)
        length = _ENTRY_CHARACTERS + sum(len(str(text)) for text in texts)
        if length < _MAX_CHARACTERS:
            size += length
            if size > _MAX_CHARACTERS:
                known.clear()
                size = length
            known[texts] = reading
        return reading

    return recall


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


@cached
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


MAX_IN_A_TEXT = 200
CUT_MARK = "[cut: "  # where the SDK left something out

_SEPARATORS = re.compile(r"[\W_]+")
_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-fA-F]{4})")
_TOKEN = re.compile(r"(?<![\w-])[A-Za-z_-]*+\d[\w-]*+", re.ASCII)
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|https?://\S+", re.DOTALL)
_SHAPE = re.compile(
    r"(?=.*[A-Za-z])(?=(?:\D*\d){4}).{5,}"  # W1234567, card_7815826
    r"|(?=.{6})(?:[A-Z]+\d+[A-Z]|\d+[A-Z]+\d|[A-Z]{2,}-?\d{3})[A-Z\d]*"  # ZFA04Y, HAT170
    r"|(?!\d+000$)\d{7,}"
)
_OTHER_SHAPE = re.compile(
    r"\d{4}-\d\d-\d\d.*|(?:19|20)\d\d[01]\d[0-3]\d(?:t\d+z?)?|\d+x\d+\w*"
    r"|(?:\d\d?-?)?[a-z]{1,9}\d?-?(?:\d\d?-)?(?:19|20)\d\d"  # 15-May-2024, mid-2024, FY2024
    r"|\d+(?:-\d+)?-?(?-i:[a-z]+|[A-Za-z]{1,3})(?:-[a-z]+)*"  # 5000mAh, 1000-piece
    r"|(?:iso|iec|rfc|cve|sha|aes|rsa|pep|ieee|utf|gpt|usd|eur|gbp)-?\d.*",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(
    r"\b(?:e\.g|example|for instance|such as|like(?<!would like)(?<!d like)|format|something)\b",
    re.IGNORECASE,
)
_EXAMPLE_REACH = 60
_AMOUNT_BEFORE = re.compile(r"(?:[$€£¥]|\d[.,])\Z")
_AMOUNT_AFTER = re.compile(r"[.,]\d")
_NUMBERED = re.compile(r"(?:#|\b(?:number|id|code|reference)(?: is)?:? \**)\Z", re.IGNORECASE)
_ABSENT = ("null", "none", "undefined", "unknown")
_ID_WORDS = ("id", "ids", "uuid", "sku", "ref", "reference", "number", "numbers")


def key_of(value: str) -> str:
    folded = value.casefold()
    return folded if folded.isalnum() else _SEPARATORS.sub("", folded)


@cached
def keys_in(text: str) -> frozenset[str]:
    """Of every word that holds a digit, and of its parts. Short ones would match by chance."""
    if "\\" in text:
        text = _ESCAPE.sub(" ", text)
    words = set(_TOKEN.findall(text.lower()))
    for word in [word for word in words if not word.isalnum()]:
        parts = word.replace("_", "-").split("-")
        words.remove(word)
        words.update(part for part in parts if not part.isalpha())
        words.add("".join(parts))
    return frozenset(word for word in words if len(word) > 3)


def stands_in(key: str, text: str) -> bool:
    """However it is spaced, but not as a piece of a longer number. Slower than `keys_in`."""
    if key not in _squashed(text):
        return False
    spaced = r"[\W_]{0,3}".join(map(re.escape, key))
    before, after = (r"(?<!\d)" if key[0].isdigit() else ""), r"(?!\d)" * key[-1].isdigit()
    return re.search(before + spaced + after, _ESCAPE.sub(" ", text).casefold()) is not None


@cached
def in_prose(text: str) -> tuple[str, ...]:
    """Dates, amounts, measures, masks, code and examples of a format are none."""
    text = _NOT_PROSE.sub(" ", MASK.sub(" ", text))
    found: dict[str, None] = {}
    if "@" in text:
        addresses = EMAIL.finditer(text)
        found = {each[0]: None for each in addresses if not _is_example(text, each.start())}
        text = EMAIL.sub(" ", text)
    for each in _TOKEN.finditer(text):
        word, start = each[0].strip("_-"), each.start()
        if not 5 <= len(word) <= 80 or word in found or _may_be_masked_elsewhere(word):
            continue
        lead = text[max(0, start - 20) : start]
        is_numbered = word.isdigit() and _NUMBERED.search(lead)
        if not is_numbered and (not _SHAPE.fullmatch(word) or _OTHER_SHAPE.fullmatch(word)):
            continue
        is_amount = _AMOUNT_BEFORE.search(lead) or _AMOUNT_AFTER.match(text, each.end())
        if not is_amount and not _is_example(text, start):
            found[word] = None
    return tuple(found)[:MAX_IN_A_TEXT]


@cached
def in_arguments(arguments: str) -> tuple[tuple[str, str], ...]:
    """Each with its argument's name. One named like an id holds one, whatever its shape."""
    found: list[tuple[str, str]] = []
    for name, value in leaves(arguments):
        words, text = name_words(name), str(value)
        is_named = bool(words) and words[-1] in _ID_WORDS and "phone" not in words
        if text.lower() in _ABSENT or CUT_MARK in text or _may_be_masked_elsewhere(text):
            continue
        if is_named and 4 <= len(key_of(text)) <= 80 and not MASK.search(text):
            found.append((name, text))
        elif isinstance(value, str):
            found += ((name, each) for each in in_prose(value))
    return tuple(found[:MAX_IN_A_TEXT])


def matching(patterns: Sequence[str], text: str) -> list[str]:
    """What the user's own patterns find: the first group, or else the whole."""
    found = (each for pattern in patterns for each in compiled(pattern).matches(text))
    values = (each[1 if each.lastindex else 0] for each in found)
    usable = (value for value in values if value and 0 < len(key_of(value)) <= 200)
    return list(itertools.islice(usable, MAX_IN_A_TEXT))


@cached
def _squashed(text: str) -> str:
    return key_of(_ESCAPE.sub(" ", text))


def _may_be_masked_elsewhere(value: str) -> bool:
    """An id with a card's form is masked where nothing calls it an id, so its source may be."""
    return 14 <= len(value) <= 19 and any(card_shaped(value))


def _is_example(text: str, place: int) -> bool:
    lead = text[max(0, place - _EXAMPLE_REACH) : place].rpartition("\n")[2]
    return _EXAMPLE.search(re.split(r"(?<!e\.g)[.!?] ", lead)[-1]) is not None
