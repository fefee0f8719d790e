"""How a time is written on a page."""

from datetime import UTC, datetime

from shadowloop.records.words import counted

_UNITS = (("year", 365 * 86_400), ("day", 86_400), ("hour", 3600), ("minute", 60))


def clock(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def iso(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def ago(moment: datetime, now: datetime) -> str:
    """A moment that is well ahead of `now`, by a sender's wrong clock, is given as it is."""
    seconds = (now - moment).total_seconds()
    if seconds < -60:
        return clock(moment)
    for unit, length in _UNITS:
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"
