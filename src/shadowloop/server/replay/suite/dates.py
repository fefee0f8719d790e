"""Dates in text, in the usual spellings, so that one birth date is changed alike in all."""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import date

_ENGLISH = "January February March April May June July August September October November December"
_MONTHS = _ENGLISH.split()
_MONTH = rf"(?P<m>(?i:{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS)}))\.?"
_DAY, _YEAR = r"(?P<d>\d\d?(?:st|nd|rd|th)?)", r"(?P<y>(?:19|20)\d\d)"
_SPELLINGS = [
    re.compile(rf"(?<!\w){spelling}(?!\d)")
    for spelling in (
        rf"{_YEAR}[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
        rf"{_YEAR}(?P<m>\d\d)(?P<d>\d\d)",
        rf"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/]{_YEAR}",
        rf"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.]{_YEAR}",
        rf"{_MONTH} {_DAY},? {_YEAR}",
        rf"{_DAY}(?: of)?[ -]{_MONTH},?[ -]{_YEAR}",
    )
]
_ANY_YEAR = re.compile(r"(?:19|20)\d\d")


def first_date(text: str) -> date | None:
    """Where day and month could be swapped, slashes have the month first and dots the day."""
    return next((day for _, day in _dates(text)), None)


def changed_dates(
    text: str, days: Container[date], change: Callable[[date], date]
) -> Iterator[tuple[int, int, str]]:
    """Where each of these days starts and ends, and the changed one in the same spelling."""
    for found, day in _dates(text):
        if day in days:
            yield found.start(), found.end(), _spelt_as(found, change(day))


def _dates(text: str) -> Iterator[tuple[re.Match[str], date]]:
    for spelling in _SPELLINGS if _ANY_YEAR.search(text) else ():
        for found in spelling.finditer(text):
            month = found["m"]
            if month.isalpha():
                month = str([name[:3] for name in _MONTHS].index(month[:3].title()) + 1)
            with suppress(ValueError):
                yield found, date(int(found["y"]), int(month), int(found["d"].rstrip("stndrh")))


def _spelt_as(found: re.Match[str], day: date) -> str:
    is_numeric = found["m"].isdecimal()
    width = min(len(found["m"]), len(found["d"])) if is_numeric else 1
    name = _MONTHS[day.month - 1][: 3 if len(found["m"]) == 3 and found["m"] != "May" else None]
    ending = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd"}.get(day.day, "th")
    parts = {
        "m": str(day.month).zfill(width) if is_numeric else name,
        "d": str(day.day).zfill(width) if found["d"].isdecimal() else f"{day.day}{ending}",
    }
    text = found[0]
    for group in sorted(parts, key=found.start, reverse=True):
        start, end = (place - found.start() for place in found.span(group))
        text = text[:start] + parts[group] + text[end:]
    return text
