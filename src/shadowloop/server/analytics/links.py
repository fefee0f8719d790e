"""Addresses of pages, and the start of a period as people type it."""

from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from shadowloop.records.errors import InputError
from shadowloop.records.settings import read_duration


def link(path: str, /, **query: object) -> str:
    """`link("/runs", agent="a", label=["k=v"])`. None is left out, and a list is repeated."""
    pairs = [
        (name, str(each).lower() if isinstance(each, bool) else str(each))
        for name, value in query.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None
    ]
    return f"{path}?{urlencode(pairs)}" if pairs else path


def run_link(run_id: str, step: int | None = None) -> str:
    return f"/runs/{quote(run_id, safe='')}" + ("" if step is None else f"#step-{step}")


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
