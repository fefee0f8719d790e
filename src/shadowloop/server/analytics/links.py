"""The addresses of the web pages, and the parser of their `since` parameter."""

from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from shadowloop.records.errors import InputError
from shadowloop.records.settings import read_duration


def link(path: str, /, **query: object) -> str:
    """Return a page's address, as in `link("/runs", agent="a", label=["k=v"])`.

    A value of None is left out, and a list repeats its parameter.
    """
    pairs = [
        (name, str(item).lower() if isinstance(item, bool) else str(item))
        for name, value in query.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None
    ]
    return f"{path}?{urlencode(pairs)}" if pairs else path


def run_link(run_id: str, step: int | None = None) -> str:
    """Return the address of a run's page, or of one step on it."""
    return f"/runs/{quote(run_id, safe='')}" + ("" if step is None else f"#step-{step}")


def parse_since(text: str, now: datetime | None = None) -> datetime:
    """Return the start of a period, from `90m`, `24h`, `7 days`, or an ISO date or time.

    A time with no zone is in UTC. Raises `InputError` for any other text.
    """
    try:
        if (length := read_duration(text)) is not None:
            return (now or datetime.now(UTC)) - length
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        raise InputError(
            f'cannot read "{text}" as a start: write 90m, 24h, 7d, 2w or a date like 2026-01-31'
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
