"""Tables for display, and the formatting of each kind of value in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shadowloop.records.prices import usd_text
from shadowloop.server.analytics.queries import Row

UNKNOWN = "-"


@dataclass(frozen=True)
class Column:
    """A column of a table. `cell` formats one row, and text is aligned to the left."""

    title: str
    cell: Callable[[Row], str]
    is_text: bool = False


@dataclass(frozen=True)
class DisplayTable:
    """A table that the terminal, Markdown and the web pages can each render."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    caption: str = ""


def whole(value: float | None) -> str:
    """Return a number rounded to an integer, with thousands separators."""
    return UNKNOWN if value is None else f"{value:,.0f}"


def percent(value: float | None) -> str:
    """Return a share as a percentage with one decimal."""
    return UNKNOWN if value is None else f"{value:.1%}"


def seconds(value: float | None) -> str:
    """Return a duration in milliseconds or seconds, with a precision that suits its size."""
    if value is None:
        return UNKNOWN
    if value < 1:
        return f"{value * 1000:.{1 if value < 0.01 else 0}f} ms"
    return f"{value:,.{2 if value < 100 else 0}f} s"


def dollars(value: float | None) -> str:
    """Return an amount of US dollars as text."""
    return UNKNOWN if value is None else usd_text(value)


def moment(iso_time: str) -> str:
    """Return an ISO time in UTC, to the minute."""
    return f"{datetime.fromisoformat(iso_time).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def version_name(row: Row) -> str:
    """Return a version's name, with its source and mode unless it is live.

    A control has the reference's name, and may have it in both modes.
    """
    version, source = str(row["version"]), row["source"]
    if source == "shadow" and row.get("mode"):
        return f"{version} ({row['mode']} shadow)"
    return version if source in ("live", version) else f"{version} ({source})"


def case_list(examples: Sequence[Row], cases: int, max_shown: int) -> str:
    """Return the ids of some example cases, out of `cases` in all.

    Long ids are shown whole, so that they can be looked up, but then only one is shown.
    """
    is_long = any(len(example["case_id"]) > 40 for example in examples[:max_shown])
    shown = examples[: 1 if is_long else max_shown]
    return ", ".join(example["case_id"] for example in shown) + (
        ", ..." if cases > len(shown) else ""
    )


def text(title: str, key: str) -> Column:
    """Return a column that shows `row[key]` as text."""
    return Column(title, lambda row: str(row[key] or ""), is_text=True)


def figure(title: str, key: str, show: Callable[[float | None], str] = whole) -> Column:
    """Return a column that shows the number `row[key]`, formatted by `show`."""
    return Column(title, lambda row: show(row[key]))
