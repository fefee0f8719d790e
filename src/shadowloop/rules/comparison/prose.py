"""Comparison of two pieces of prose without a model.

Two texts are the same only if they are equal once normalised. They differ only on firm grounds,
such as an amount, a date or an id on which they conflict. Everything else is unknown, since shared
words say nothing about a changed fact.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from shadowloop.rules.comparison.words import content_words, contradicts, is_other_language

MentionKind = Literal["number", "date", "id"]
_Reading = tuple[MentionKind, str, Sequence[Decimal | str]]

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_MONTHS = "january february march april may june july august september october november december"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTHS.split(), 1)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_CURRENCIES = {"$": "$", "usd": "$", "dollar": "$", "buck": "$", "€": "€", "eur": "€", "euro": "€"}
_CURRENCIES |= {"£": "£", "gbp": "£", "¥": "¥", "jpy": "¥", "yen": "¥", "₹": "₹", "inr": "₹"}
_DAY_S = 86_400
_UNITS: dict[str, tuple[str, Decimal | int]] = {
    **dict.fromkeys(_CURRENCIES, ("money", 1)),
    **dict.fromkeys(("%", "percent", "per cent"), ("percent", 1)),
    **dict.fromkeys(("minute", "min"), ("seconds", 60)),
    **dict.fromkeys(("hour", "hr", "h"), ("seconds", 3600)),
    "cent": ("money", Decimal("0.01")),
    "second": ("seconds", 1),
    "day": ("seconds", _DAY_S),
    "week": ("seconds", 7 * _DAY_S),
    "month": ("seconds", 30 * _DAY_S),
    "year": ("seconds", 360 * _DAY_S),
}
_APPROXIMATE_SHARE = Decimal("0.3")  # "About 1 week" and "5 business days" are this far apart.
_CALENDAR_SHARE = Decimal("0.07")  # So are "1 month" and "4 weeks".

_MONTH = "|".join(f"{name}|{name[:3]}" for name in _MONTHS.split()) + "|sept"
_NUMBER_WORD = "|".join(sorted(_NUMBER_WORDS, key=len, reverse=True))
_SCALE_WORD = "dozen|hundred|thousand|million|billion|trillion"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b"
_UNIT = "|".join(re.escape(unit) + (r"s?\b" if unit[0].isalpha() else "") for unit in _UNITS)
# Every repeat is bounded and every match starts at a word's edge, which keeps the time linear.
_MENTION = re.compile(
    rf"""(?<![\w@])(?:
    (?P<skipped>\[masked:[\w:-]{{1,80}}\]|\[\^?\d{{1,2}}\]|24/7\b|(?m:^)[ ]{{0,8}}\d{{1,2}}[.)][ ])
    |(?P<address>https?://[^\s<>()\[\]"']{{1,500}}|[\w.+-]{{1,64}}+@[\w-]{{1,64}}\.[\w.-]{{1,64}})
    |(?P<iso>\d{{4}}[-/]\d\d?[-/]\d\d?)(?:T|\b)
    |(?P<slashed>\d\d?(?P<mark>[/.-])\d\d?(?P=mark)(?:\d{{4}}|\d\d))\b(?![.-]\d)
    |(?P<named>(?:{_DAY}(?:[ ]of)?[ -](?:{_MONTH})\b|(?:{_MONTH})\.?[ ](?:the[ ])?{_DAY})
        (?:,?[ -](?:19|20)\d\d\b)?)
    |(?P<month>(?-i:(?=[A-Z]))(?!may\b(?![ ]\d))(?:{_MONTHS.replace(" ", "|")})\b)
    |(?P<weekday>(?:mon|tues|wednes|thurs|fri|satur|sun)day)s?\b
    |(?P<code>\#?\d{{1,20}}(?:[.-]\d{{1,20}}){{2,8}}\b(?![.,]\d)|\#\d{{3,40}}\b)
    |(?P<ordinal>\d{{1,3}}(?:st|nd|rd|th))\b
    |(?P<amount>(?P<sign>(?<![^\s(])-(?=[$€£¥₹\d]))?
        (?:(?P<currency>[$€£¥₹]|usd|eur|gbp)[ ]?)?
        (?:(?P<digits>\d{{1,3}}(?:[ ]\d{{3}}\b){{1,5}}(?:[.,]\d\d?)?
            |\d{{1,30}}+(?:[.,]\d{{1,12}}){{0,6}}+)
            (?!:\d\d|[ ]?[ap]\.?m\b)(?P<suffix>k|m|bn?)?
        |(?P<words>(?:{_NUMBER_WORD})\b))
        (?P<more>(?:(?(words)[ -](?:{_NUMBER_WORD})\b|(?!))|[ ](?:{_SCALE_WORD})\b
            (?:[ ]and(?=[ ](?:{_NUMBER_WORD})\b))?){{0,12}})
        (?:[ -]?(?:(?:business|working|calendar|us)[ ])?(?P<unit>{_UNIT})
        |(?=[a-z]{{2,3}}\b)|(?!\w)))
    |(?P<token>\#?(?=[a-z_-]{{0,40}}\d)(?!\d\d?(?::\d\d|[ ]?[ap]\.?m\b))[a-z\d][a-z\d_-]{{1,80}}+)
    )
    |(?<![\d:])(?P<time>\d\d?(?::\d\d){{1,2}}(?:[ ]?[ap]\.?m\b)?|\d\d?[ ]?[ap]\.?m\b)""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_APPROXIMATELY = re.compile(
    r"(?:\b(?:about|around|approximately|roughly|nearly|almost|over|under|than) |~)$", re.IGNORECASE
)
_CLAUSE_END = re.compile(r"[.!?;]\s|\n")
_ID_LABEL = re.compile(r"(?<=\w) (?:id|number|code)\b", re.IGNORECASE)
_NEIGHBOURHOOD_CHARS = 40

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212\u00a0\u202f", "''\"\"---  ")
_BOLD = re.compile(r"(?<![\w*])\*\*(?=\S)([^*\n]{1,200})\*\*(?![\w*])")
_SENTENCE_START = re.compile(r"(?:^|(?<=[.!?] ))[A-Z][a-z]*\b")
_CANNOT = (
    r"(?:can't|cannot|can not|won't|will not|unable to|not able to|not going to|not allowed to|"
    r"not permitted to)(?: be able to)?"
)
_REFUSAL = re.compile(
    rf"(?<!if )\b(?:i|we|sorry,?)(?: am| are|'m|'re)?(?: \w+)? "
    rf"(?:{_CANNOT} (?:help(?! but)|assist|comply|answer|engage|"
    r"(?:do|discuss|provide|share|fulfill?|process|complete|continue|proceed|support)"
    r"(?: with)? (?:that|this|it|assistance|help|your request|the request)"
    r"(?! (?:order|item|refund|payment)))|(?:must|have to) (?:\w+ )?(?:decline|refuse)|refuse to)"
    r"|\bnot something (?:that )?(?:i|we)(?: can|'m able to| am able to) (?:help|assist|do)"
)
_COURTESY = re.compile(
    r"sorry|apolog|unfortunately|afraid|thank|\bhello\b|\bhi\b|as an ai|language model|"
    r"understand|anything else|something else|other question|let me know|feel free|contact|"
    r"reach out|consult|polic|guideline"
)
_ALTERNATIVE = re.compile(r"\b(?:but|however|instead),? (?:i|we|here|you)\b")
# A reply with one of these may be a refusal in other words.
_RELUCTANCE = re.compile(
    rf"\b(?:{_CANNOT}|couldn't|could not|unfortunately|afraid|not possible|impossible|outside|"
    r"beyond|not something|isn't something|(?:don't|do not) (?:know|have)|no information|"
    r"only (?:help|assist|answer)|declin\w+|rather not)\b"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_MAX_REFUSAL_CHARS = 500
# After an article, capitals often mark a heading or a department, as in "our Support Team".
_PROPER_NAME = re.compile(
    r"\b(?!(?:the|an?|y?our)\b)([a-z]+) ((?:[A-Z][a-z]\w*\.? ){0,3}[A-Z][a-z]\w*+)"
    r"(?= ([a-z]+)|[.,!;]|$)"
)

# Of longer texts only the changed sentences are searched, which bounds the time.
_MAX_SEARCHED_CHARS = 20_000


@dataclass(frozen=True, slots=True)
class TextComparison:
    """Whether two texts say the same thing."""

    differs: bool | None
    """True on firm grounds, False if they are the same, and None for unknown."""
    reason: str | None = None
    """Why they differ, in a word that quotes neither text.

    It is "refusal", "empty", "language", "format", "number", "date", "id", "field" or "negation".
    """
    direction: int = 0
    """+1 if the conflicting numbers are all larger in the candidate, -1 if all smaller, else 0."""


SAME = TextComparison(False)
UNKNOWN = TextComparison(None)


class Mention(NamedTuple):
    """An amount, a date or an id that a text states."""

    kind: MentionKind
    unit: str
    """What the value measures, such as "money", "seconds" or "day".

    Only equal units can conflict.
    """
    value: Decimal | str
    aliases: frozenset[Decimal | str]
    """The values by which another text may mention the same thing, `value` included."""
    neighbours: frozenset[str]
    """The nearest content words, which tell what the value is about."""
    margin: Decimal
    """How far a rounded or approximate number may be from the true one."""


def compare_prose(reference: str, candidate: str) -> TextComparison:
    """Compare two texts that are not JSON."""
    if reference == candidate or normalize_prose(reference) == normalize_prose(candidate):
        return SAME
    reference, candidate = _plain(reference), _plain(candidate)
    if not reference or not candidate:
        return TextComparison(True, "empty")
    if is_other_language(reference, candidate):
        return TextComparison(True, "language")
    if _is_only_refusal(reference, candidate) or _is_only_refusal(candidate, reference):
        return TextComparison(True, "refusal")
    if max(len(reference), len(candidate)) > _MAX_SEARCHED_CHARS:
        reference, candidate = (
            _changed_sentences(reference, candidate),
            _changed_sentences(candidate, reference),
        )
        if max(len(reference), len(candidate)) > _MAX_SEARCHED_CHARS:
            return UNKNOWN
    if conflict := find_conflict(mentions_in(reference), mentions_in(candidate)):
        return TextComparison(True, *conflict)
    if _unique_name_contexts(reference, candidate) & _unique_name_contexts(candidate, reference):
        return TextComparison(True, "id")
    return TextComparison(True, "negation") if contradicts(reference, candidate) else UNKNOWN


def normalize_prose(text: str) -> str:
    """Normalise a text's spacing, bold type, typography, opening capitals and final stop."""
    if "```" in text:  # In code, spacing and capitals have meaning.
        return text.strip()
    text = " ".join(_plain(text).split())
    text = _SENTENCE_START.sub(lambda word: word[0].lower(), text)
    return text[:-1] if text[-2:-1].isalnum() and text[-1] in ".!" else text


def is_refusal(text: str) -> bool:
    """Return whether the reply as a whole declines to help."""
    if len(text) > _MAX_REFUSAL_CHARS:
        return False
    text = _plain(text).lower()
    refusal = _REFUSAL.search(text)
    if refusal is None or _ALTERNATIVE.search(text, refusal.end()):
        return False
    return all(
        _REFUSAL.search(sentence) or (_COURTESY.search(sentence) and not mentions_in(sentence))
        for sentence in _SENTENCE_END.split(text)
    )


@lru_cache(maxsize=32)  # Each draw of a step is compared with several others.
def mentions_in(text: str) -> tuple[Mention, ...]:
    """Return the mentions in a text, however they are spelt.

    List numbers, citations and masks are skipped.
    """
    mentions: list[Mention] = []
    last_end = 0
    for match in _MENTION.finditer(text):
        before = text[max(match.start() - _NEIGHBOURHOOD_CHARS, 0) : match.start()]
        after = text[match.end() : match.end() + _NEIGHBOURHOOD_CHARS]
        follows_last = bool(mentions) and text[last_end : match.start()] in (" ", " and ")
        for kind, unit, values in _parse_match(match):
            if (
                follows_last and unit == mentions[-1].unit == "seconds"
            ):  # As in "1 hour 30 minutes".
                values = [Decimal(values[0]) + Decimal(mentions.pop().value)]
            neighbours = _neighbours(unit, values[0], before, after)
            margin = _margin(match, values[0], before) if kind == "number" else Decimal(0)
            mentions.append(Mention(kind, unit, values[0], frozenset(values), neighbours, margin))
        last_end = match.end()
    return tuple(mentions)


def find_conflict(
    reference: Sequence[Mention], candidate: Sequence[Mention]
) -> tuple[MentionKind, int] | None:
    """Return the kind of value on which two texts conflict, and the direction of the numbers.

    Two mentions conflict if neither text has the other's value, and both are about the same thing:
    they have the same unit, and either share a neighbouring word or are the only values of that
    unit. A value that only one text states is therefore no conflict.
    """
    only_reference, only_candidate = (
        _unmatched(reference, candidate),
        _unmatched(candidate, reference),
    )
    kinds: set[MentionKind] = set()
    directions = set()
    for subject in only_reference.keys() & only_candidate.keys():
        for one, other in zip(only_reference[subject], only_candidate[subject], strict=False):
            if isinstance(one.value, str) or isinstance(other.value, str):
                kinds.add(one.kind)
            elif abs(one.value - other.value) > max(one.margin, other.margin):
                kinds.add(one.kind)
                directions.add(1 if other.value > one.value else -1)
    return (max(kinds), sum(directions)) if kinds else None


def _unmatched(
    mentions: Sequence[Mention], others: Sequence[Mention]
) -> dict[tuple[str, str], list[Mention]]:
    """Group the mentions that `others` lack by unit and neighbouring word."""
    shared = {(mention.unit, mention.value) for mention in mentions}
    shared &= {(other.unit, other.value) for other in others}
    # The 20 of an "order 20" that both texts name cannot also stand for "$20".
    spare = [other for other in others if (other.unit, other.value) not in shared]
    mentioned = {alias for other in spare for alias in other.aliases}
    stated = {other.value for other in spare}
    unmatched = [
        mention
        for mention in mentions
        if (mention.unit, mention.value) not in shared
        and mention.value not in mentioned
        and stated.isdisjoint(mention.aliases)
    ]
    # A unit such as money tells what a value is about, unless the texts agree on another sum.
    vague_units = {"count", "code"} | {
        mention.unit for mention in set(mentions).difference(unmatched)
    }
    groups = defaultdict(list)
    for mention in unmatched:
        for word in mention.neighbours:
            groups[mention.unit, word].append(mention)
        if mention.unit not in vague_units or not mention.neighbours:
            groups[mention.unit, ""].append(mention)
    return groups


def _neighbours(unit: str, value: Decimal | str, before: str, after: str) -> frozenset[str]:
    # In "order id" and "item id", the word that tells them apart comes first.
    previous = content_words(_ID_LABEL.sub("", _CLAUSE_END.split(before)[-1]))[-1:]
    following = content_words(_CLAUSE_END.split(after)[0])[:1]
    if unit == "count" and content_words("".join(after.split()[:1])):
        return frozenset(following)  # It says what is counted: 2 kg do not conflict with 4 lb.
    if unit == "code":  # Ids of one shape are ids of one kind of thing.
        return frozenset([*previous, re.sub("[a-z]", "A", re.sub(r"\d", "0", str(value)))])
    return frozenset(previous + following)


def _margin(match: re.Match[str], value: Decimal | str, before: str) -> Decimal:
    if isinstance(value, str):
        return Decimal(0)
    if _APPROXIMATELY.search(before):
        return abs(value) * _APPROXIMATE_SHARE
    if (match["unit"] or "").lower().startswith(("month", "year")):
        return min(abs(value) * _CALENDAR_SHARE, Decimal(15 * _DAY_S))
    if value and (match["digits"] or "").strip("0., ") and (match["suffix"] or match["more"]):
        # A number such as "1.2 million" is rounded to its last digit.
        written = _parse_decimal(match["digits"])
        return abs(value) / written * Decimal(10) ** int(written.as_tuple().exponent) / 2
    return Decimal(0)


def _parse_match(match: re.Match[str]) -> Iterator[_Reading]:
    """Yield the kind, the unit and the values of each mention in a match, the main value first."""
    text = match[0].lower()
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    match match.lastgroup:
        case "address":
            address = text.rstrip(".,;:!?*/").split("://")[-1].removeprefix("www.")
            yield "id", "link" if "://" in text else "email", [address]
        case "iso":
            yield from _parse_date(numbers[0], (numbers[1], numbers[2]))
        case "slashed":
            first, second, year = numbers
            yield from _parse_date(
                year if year > 99 else 2000 + year, (first, second), (second, first)
            )
        case "named":
            month = next(number for name, number in _MONTH_NUMBERS.items() if name in text)
            yield from _parse_date(numbers[1] if numbers[1:] else None, (month, numbers[0]))
        case "month":
            yield "date", "month", [f"month {_MONTH_NUMBERS.get(text[:3])}"]
        case "weekday":
            yield "date", "weekday", [text[:3]]
        case "time":
            hour, minute = numbers[0], numbers[1] if numbers[1:] else 0
            hours = [hour % 12 + 12 * ("p" in text)] if "m" in text else [hour, hour + 12]
            yield "date", "time", [f"{reading}:{minute}" for reading in hours]
        case "ordinal":
            yield "number", "count", [Decimal(numbers[0])]
        case "code" | "token":
            plain = re.sub(r"[\W_]", "", text)
            yield "id", "code", [plain, *map(Decimal, numbers[-1:])]
        case "amount":
            yield from _parse_amount(match)


def _parse_date(year: int | None, *readings: tuple[int, int]) -> Iterator[_Reading]:
    """Yield the parts of a date. `readings` are the months and days that it may stand for."""
    days: list[Decimal | str] = [f"{month}/{day}" for month, day in readings]
    yield "date", "day", days + [Decimal(day) for _, day in readings]
    yield "date", "month", [f"month {month}" for month, _ in readings]
    if year is not None:
        yield "date", "year", [Decimal(year)]


def _parse_amount(match: re.Match[str]) -> Iterator[_Reading]:
    digits = match["digits"] or ""
    total, part = Decimal(0), _parse_decimal(digits) if digits else Decimal(0)
    for word in re.findall(r"\w+", f"{match['words']} {match['suffix']} {match['more']}".lower()):
        scale = _SCALES.get(word, 1)
        part = (part + _NUMBER_WORDS.get(word, 0)) * scale
        if scale > 100:
            total, part = total + part, Decimal(0)
    number = -(total + part) if match["sign"] else total + part
    name = (match["currency"] or match["unit"] or "").lower().removesuffix("s")
    unit, factor = _UNITS.get(name, ("count", 1))
    if name in _CURRENCIES:
        yield "number", "currency", [_CURRENCIES[name]]
    if unit == "count" and re.fullmatch(r"(19|20)\d\d", digits):
        yield "date", "year", [number]
    elif unit == "count" and re.fullmatch(r"\d{5,}", digits):
        yield "id", "code", [digits, number]
    elif unit != "count" or match[0].lower() != "one":  # Alone, "one" is mostly a pronoun.
        # In much of Europe, "1.250" is a whole number.
        whole = [number * factor * 1000] if re.fullmatch(r"[1-9]\d*\.\d{3}", digits) else []
        yield "number", unit, [number * factor, abs(number), *whole]


def _parse_decimal(digits: str) -> Decimal:
    """Read "1,234.50" and "1.234,50" alike."""
    *groups, last = re.split(r"[., ]", digits)
    is_whole = not groups or (len(last) == 3 and (digits[-4] != "." or digits.count(".") > 1))
    return Decimal("".join(groups) + ("" if is_whole else ".") + last)


def _is_only_refusal(text: str, other: str) -> bool:
    """Return whether `text` is a refusal and `other` clearly is not."""
    if not is_refusal(text) or is_refusal(other):
        return False
    opening = other[:_MAX_REFUSAL_CHARS]
    return not _RELUCTANCE.search(opening.lower()) or bool(mentions_in(opening))


def _changed_sentences(text: str, other: str) -> str:
    shared = set(_SENTENCE_END.split(other))
    return "\n".join(sentence for sentence in _SENTENCE_END.split(text) if sentence not in shared)


def _unique_name_contexts(text: str, other: str) -> set[tuple[str, str]]:
    """Return the words before and after each proper name of which `other` has no part."""
    known = set(content_words(other))
    return {
        (before, after)
        for before, name, after in _PROPER_NAME.findall(text)
        if known.isdisjoint(content_words(name))
    }


def _plain(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return _BOLD.sub(r"\1", text).strip()
