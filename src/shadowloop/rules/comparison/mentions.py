"""Find the amounts, dates and ids in a text, however they are spelt, and those that conflict."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from shadowloop.rules.comparison.words import content_words

FactKind = Literal["number", "date", "id"]


class Mention(NamedTuple):
    """A value that a text states."""

    kind: FactKind
    unit: str
    """Only facts with one unit can conflict: "money", "seconds", "day" and so on."""
    value: Decimal | str
    aliases: frozenset[Decimal | str]
    """The values by which another text may mention this fact, `value` included."""
    neighbours: frozenset[str]
    """The nearest content words, which tell what the value is about."""
    margin: Decimal
    """How far a rounded or approximate number may be from the true one."""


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
_FACT = re.compile(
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


@lru_cache(maxsize=32)  # Each draw of a step is compared with several others.
def facts_in(text: str) -> tuple[Mention, ...]:
    """Return the facts in `text`. List numbers, citation marks and masks are not facts."""
    facts: list[Mention] = []
    last_end = 0
    for match in _FACT.finditer(text):
        before = text[max(match.start() - _NEIGHBOURHOOD_CHARS, 0) : match.start()]
        after = text[match.end() : match.end() + _NEIGHBOURHOOD_CHARS]
        follows_last = bool(facts) and text[last_end : match.start()] in (" ", " and ")
        for kind, unit, values in _read(match):
            if follows_last and unit == facts[-1].unit == "seconds":  # As in "1 hour 30 minutes".
                values = [Decimal(values[0]) + Decimal(facts.pop().value)]
            neighbours = _neighbours(unit, values[0], before, after)
            margin = _margin(match, values[0], before) if kind == "number" else Decimal(0)
            facts.append(Mention(kind, unit, values[0], frozenset(values), neighbours, margin))
        last_end = match.end()
    return tuple(facts)


def conflict(
    reference: Sequence[Mention], candidate: Sequence[Mention]
) -> tuple[FactKind, int] | None:
    """Return the kind of fact on which two texts conflict, and the direction of the numbers.

    Two facts conflict if neither text mentions the other's value, and both are about one
    thing: they have the same unit, and either a neighbouring word in common or no other value
    of that unit beside them. A fact that only one text states is therefore no conflict.
    """
    theirs, ours = _unmatched(reference, candidate), _unmatched(candidate, reference)
    kinds: set[FactKind] = set()
    directions = set()
    for subject in theirs.keys() & ours.keys():
        for one, other in zip(theirs[subject], ours[subject], strict=False):
            if isinstance(one.value, str) or isinstance(other.value, str):
                kinds.add(one.kind)
            elif abs(one.value - other.value) > max(one.margin, other.margin):
                kinds.add(one.kind)
                directions.add(1 if other.value > one.value else -1)
    return (max(kinds), sum(directions)) if kinds else None


def _unmatched(
    facts: Sequence[Mention], others: Sequence[Mention]
) -> dict[tuple[str, str], list[Mention]]:
    """Group the facts that `others` do not mention by unit and neighbouring word."""
    shared = {(each.unit, each.value) for each in facts}
    shared &= {(each.unit, each.value) for each in others}
    # The 20 of an "order 20" that both texts name cannot also stand for "$20".
    spare = [other for other in others if (other.unit, other.value) not in shared]
    mentioned = {alias for other in spare for alias in other.aliases}
    stated = {other.value for other in spare}
    unmatched = [
        fact
        for fact in facts
        if (fact.unit, fact.value) not in shared
        and fact.value not in mentioned
        and stated.isdisjoint(fact.aliases)
    ]
    # A unit such as money tells what a value is about, unless the texts agree on another sum.
    vague_units = {"count", "code"} | {fact.unit for fact in set(facts).difference(unmatched)}
    groups = defaultdict(list)
    for fact in unmatched:
        for word in fact.neighbours:
            groups[fact.unit, word].append(fact)
        if fact.unit not in vague_units or not fact.neighbours:
            groups[fact.unit, ""].append(fact)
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
    if (
        value and (match["digits"] or "").strip("0., ") and (match["suffix"] or match["more"])
    ):  # As in "1.2 million".
        written = _decimal(match["digits"])
        return abs(value) / written * Decimal(10) ** int(written.as_tuple().exponent) / 2
    return Decimal(0)


_Reading = tuple[FactKind, str, Sequence[Decimal | str]]


def _read(match: re.Match[str]) -> Iterator[_Reading]:
    """Yield the kind, the unit and the values of each fact in a match, the main value first."""
    text = match[0].lower()
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    match match.lastgroup:
        case "address":
            address = text.rstrip(".,;:!?*/").split("://")[-1].removeprefix("www.")
            yield "id", "link" if "://" in text else "email", [address]
        case "iso":
            yield from _date(numbers[0], (numbers[1], numbers[2]))
        case "slashed":
            first, second, year = numbers
            yield from _date(year if year > 99 else 2000 + year, (first, second), (second, first))
        case "named":
            month = next(number for name, number in _MONTH_NUMBERS.items() if name in text)
            yield from _date(numbers[1] if numbers[1:] else None, (month, numbers[0]))
        case "month":
            yield "date", "month", [f"month {_MONTH_NUMBERS.get(text[:3])}"]
        case "weekday":
            yield "date", "weekday", [text[:3]]
        case "time":
            hour, minute = numbers[0], numbers[1] if numbers[1:] else 0
            hours = [hour % 12 + 12 * ("p" in text)] if "m" in text else [hour, hour + 12]
            yield "date", "time", [f"{each}:{minute}" for each in hours]
        case "ordinal":
            yield "number", "count", [Decimal(numbers[0])]
        case "code" | "token":
            plain = re.sub(r"[\W_]", "", text)
            yield "id", "code", [plain, *map(Decimal, numbers[-1:])]
        case "amount":
            yield from _amount(match)


def _date(year: int | None, *readings: tuple[int, int]) -> Iterator[_Reading]:
    """Yield a date's facts. `readings` are the months and days that it may stand for."""
    days: list[Decimal | str] = [f"{month}/{day}" for month, day in readings]
    yield "date", "day", days + [Decimal(day) for _, day in readings]
    yield "date", "month", [f"month {month}" for month, _ in readings]
    if year is not None:
        yield "date", "year", [Decimal(year)]


def _amount(match: re.Match[str]) -> Iterator[_Reading]:
    digits = match["digits"] or ""
    total, part = Decimal(0), _decimal(digits) if digits else Decimal(0)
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


def _decimal(digits: str) -> Decimal:
    """Read "1,234.50" and "1.234,50" alike."""
    *groups, last = re.split(r"[., ]", digits)
    is_whole = not groups or (len(last) == 3 and (digits[-4] != "." or digits.count(".") > 1))
    return Decimal("".join(groups) + ("" if is_whole else ".") + last)
