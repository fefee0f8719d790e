"""What identifiers look like. Two are the same if their keys are: case and punctuation are lost."""

import itertools
import re
from collections.abc import Iterator, Sequence

from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.patterns import compiled
from shadowloop.records.privacy import MASK
from shadowloop.rules.assertions.remembered import remembered
from shadowloop.rules.assertions.results import name_words
from shadowloop.rules.sensitive.cards import card_shaped
from shadowloop.rules.sensitive.patterns import EMAIL

MOST_IN_A_TEXT = 200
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


@remembered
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


@remembered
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
    return tuple(found)[:MOST_IN_A_TEXT]


@remembered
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
    return tuple(found[:MOST_IN_A_TEXT])


def leaves(arguments: str, only: str | None = None) -> Iterator[tuple[str, str | int | float]]:
    """Every text and number, with the name of the nearest field. `only` names an argument."""
    parsed = parse_json(arguments)
    pending: list[tuple[str, object]] = [(only, fields(parsed).get(only)) if only else ("", parsed)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += ((name, each) for each in reversed(value))
        elif isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield name, value


def matching(patterns: Sequence[str], text: str) -> list[str]:
    """What the user's own patterns find: the first group, or else the whole."""
    found = (each for pattern in patterns for each in compiled(pattern).matches(text))
    values = (each[1 if each.lastindex else 0] for each in found)
    usable = (value for value in values if value and 0 < len(key_of(value)) <= 200)
    return list(itertools.islice(usable, MOST_IN_A_TEXT))


@remembered
def _squashed(text: str) -> str:
    return key_of(_ESCAPE.sub(" ", text))


def _may_be_masked_elsewhere(value: str) -> bool:
    """An id with a card's form is masked where nothing calls it an id, so its source may be."""
    return 14 <= len(value) <= 19 and any(card_shaped(value))


def _is_example(text: str, place: int) -> bool:
    lead = text[max(0, place - _EXAMPLE_REACH) : place].rpartition("\n")[2]
    return _EXAMPLE.search(re.split(r"(?<!e\.g)[.!?] ", lead)[-1]) is not None
