"""The start of a report's period, as people type it."""

import re
from datetime import UTC, datetime, timedelta

from shadowloop.records.errors import InputError

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")
_SHORT_UNITS = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


def parse_since(text: str, now: datetime | None = None) -> datetime:
    """A length of time back from now (`90m`, `24h`, `7 days`), or an ISO date or time in UTC."""
    try:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower()):
            typed = _SHORT_UNITS.get(match[2], match[2])
            unit = next(unit for unit in _UNITS if unit.startswith(typed))
            return (now or datetime.now(UTC)) - timedelta(**{unit: float(match[1])})
        moment = datetime.fromisoformat(text.strip())
    except (StopIteration, ValueError, OverflowError):
        raise InputError(
            f'cannot read "{text}" as a start: write 90m, 24h, 7d, 2w or a date like 2026-01-31'
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
