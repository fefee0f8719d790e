"""Sentences and figures that describe shifts and periods to users."""

from collections.abc import Iterable
from datetime import datetime

from shadowloop.server.analytics import cells
from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift.samples import Drift, MetricSeries, Shift

_MAX_NAME_LENGTH = 80
_FIGURES = {
    "share": cells.percent,
    "count": cells.whole,
    "seconds": cells.seconds,
    "usd": cells.dollars,
}
_AMOUNTS = {
    MetricSeries("steps"): "number of steps",
    MetricSeries("context"): "peak context in tokens",
    MetricSeries("latency", "run"): "time per run",
    MetricSeries("latency", "model"): "time per model call",
    MetricSeries("cost"): "cost",
    MetricSeries("input_length"): "input length in characters",
    MetricSeries("reply_length"): "reply length in characters",
}


def figure(unit: str, value: float) -> str:
    """Return a value in one of a shift's units, as text."""
    return _FIGURES[unit](value)


def sentence(title: str, unit: str, before: float, after: float) -> str:
    """Return a sentence that says how a figure moved, from what to what."""
    was, now = figure(unit, before), figure(unit, after)
    subject = f"The share of {title}" if unit == "share" else f"The {title}"
    if was == now:
        return f"{subject} stayed at {now}."
    return f"{subject} {'rose' if after > before else 'fell'} from {was} to {now}."


def median_title(series: MetricSeries) -> str:
    """Return the name of an amount's median, such as "median cost"."""
    return f"median {_AMOUNTS[series]}"


def tail_title(series: MetricSeries, unit: str, cut: float, is_above: bool) -> str:
    """Return the conversations whose amount is beyond a cut point, in words."""
    side = "above" if is_above else "below"
    return f"conversations whose {_AMOUNTS[series]} is {side} {figure(unit, cut)}"


def indicator_title(series: MetricSeries) -> str:
    """Return the conversations that have an indicator, in words."""
    subject = _truncate(series.subject)
    match series.metric, series.value:
        case "success", "false":
            return "conversations that are labelled a failure"
        case "success", _:
            return "conversations that succeed"
        case "replies", _:
            return f"conversations with {'a refusal' if subject == 'refusal' else 'an empty reply'}"
        case "tools", "1":
            return f"conversations that call {subject}"
        case "tools", times:
            return f"conversations that call {subject} {times} times or more"
        case "errors", "tool":
            return f"conversations in which {subject} failed"
        case "errors", "model":
            return "conversations in which a model call failed"
        case "errors", _:
            return "conversations in which a run failed"
        case "finish_reasons", _:
            return f'conversations with the finish reason "{subject}"'
        case "divergence", _:
            return f"conversations in which {subject} diverged"
    return f'conversations labelled {subject} = "{_truncate(series.value)}"'


def length(seconds: float) -> str:
    """Return a length of time in words, such as "15 minutes"."""
    units = (("day", 86400, 2), ("hour", 3600, 1), ("minute", 60, 1), ("second", 1, 0))
    name, size = next(
        (name, size) for name, size, min_count in units if seconds >= size * min_count
    )
    number = f"{seconds / size:.3g}"
    return f"{number} {name}" + ("" if number == "1" else "s")


def moment(time: datetime) -> str:
    """Return a time in UTC, to the minute."""
    return cells.moment(time.isoformat())


def baseline(settings: DriftSettings) -> str:
    """Return the configured baseline in words."""
    if not settings.is_pinned:
        return f"the trailing {length(settings.trailing_days * 86400)}"
    version, since, until = (
        settings.baseline_version,
        settings.baseline_since,
        settings.baseline_until,
    )
    parts = [f"version {version}" if version is not None else "the traffic"]
    parts += [f"from {moment(since)}"] if since else []
    parts += [f"until {moment(until)}"] if until else []
    return " ".join(parts)


def sides(shift: Shift) -> str:
    """Return the two periods that a shift compares, with their sizes."""
    recent, baseline = (
        f"{period.description}, " if period else "" for period in (shift.recent, shift.baseline)
    )
    return (
        f"recent: {recent}{shift.recent_conversations:,} tested; "
        f"baseline: {baseline}{shift.baseline_conversations:,} tested"
    )


def by_sides(shifts: Iterable[Shift]) -> dict[str, list[Shift]]:
    """Group shifts by the periods that they compare."""
    groups: dict[str, list[Shift]] = {}
    for shift in shifts:
        groups.setdefault(sides(shift), []).append(shift)
    return groups


def notes(drift: Drift) -> list[str]:
    """Return what a reader should know before trusting a result."""
    stale = ["Its traffic has stopped, so this is about its last runs."] if drift.is_stale else []
    names = ", ".join(metric.replace("_", " ") for metric in drift.unmeasured)
    return [*stale, f"Known for too few conversations to compare: {names}."] if names else stale


def _truncate(name: str | None) -> str:
    name = name or ""
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}..."
