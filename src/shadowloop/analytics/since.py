"""The start of a report's period, as people type it."""

from datetime import UTC, datetime

from shadowloop.records.durations import read_duration
from shadowloop.records.errors import InputError


def parse_since(text: str, now: datetime | None = None) -> datetime:
    """A length of time back from now (`90m`, `24h`, `7 days`), or an ISO date or time in UTC."""
    try:
        if (length := read_duration(text)) is not None:
            return (now or datetime.now(UTC)) - length
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        raise InputError(
            f'cannot read "{text}" as a start: write 90m, 24h, 7d, 2w or a date like 2026-01-31'
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
