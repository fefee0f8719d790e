"""Tables, and how each kind of value is written in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shadowloop.records.prices import usd_text
from shadowloop.server.analytics.queries import Row

UNKNOWN = "-"


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], str]
    is_text: bool = False


@dataclass(frozen=True)
class DisplayTable:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    caption: str = ""


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 1:
        return f"{value * 1000:.{1 if value < 0.01 else 0}f} ms"
    return f"{value:,.{2 if value < 100 else 0}f} s"


def dollars(value: float | None) -> str:
    return UNKNOWN if value is None else usd_text(value)


def moment(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def version_name(row: Row) -> str:
    """A control has the reference's name, and may have it in both modes."""
    version, source = str(row["version"]), row["source"]
    if source == "shadow" and row.get("mode"):
        return f"{version} ({row['mode']} shadow)"
    return version if source in ("live", version) else f"{version} ({source})"


def case_list(examples: Sequence[Row], cases: int, most: int) -> str:
    """Long ids are shown whole, so that they can be looked up, but then only one of them."""
    is_long = any(len(each["case_id"]) > 40 for each in examples[:most])
    shown = examples[: 1 if is_long else most]
    return ", ".join(each["case_id"] for each in shown) + (", ..." if cases > len(shown) else "")


def text(title: str, key: str) -> Column:
    return Column(title, lambda row: str(row[key] or ""), is_text=True)


def figure(title: str, key: str, show: Callable[[float | None], str] = whole) -> Column:
    return Column(title, lambda row: show(row[key]))
