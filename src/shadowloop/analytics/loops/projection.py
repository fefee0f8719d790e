"""What failures would cost in a day and a year, at the pace observed."""

import math

from shadowloop.analytics.loops.figures import Projection
from shadowloop.records.words import counted

DAY_S = 86_400
SHORTEST_SPAN_S = 20 * 3600  # under a day, so that the last 24 hours of a quiet agent still count
FEWEST_TASKS = 20
_Z = 1.959964


def why_not(span_s: float | None, timed_tasks: int) -> str | None:
    if span_s is None:
        return "these runs carry no times"
    if span_s < SHORTEST_SPAN_S:
        return (
            f"the runs span {length_of_time(span_s)}, and it takes "
            f"{length_of_time(SHORTEST_SPAN_S)} to see how traffic varies through a day"
        )
    if timed_tasks < FEWEST_TASKS:
        return f"{counted(timed_tasks, 'task')} cannot show a pace; it takes {FEWEST_TASKS}"
    return None


def project(total_usd: float, squares: float, span_s: float) -> Projection:
    """`squares` sums each failure's cost squared.

    The interval is Byar's for a Poisson count, on as many equal failures as these are worth.
    """
    daily = total_usd * DAY_S / span_s
    low = high = None
    if squares:
        count = total_usd**2 / squares
        low = daily * _cube_root_bound(count, -_Z) / count
        high = daily * _cube_root_bound(count + 1, _Z) / count
    return Projection(span_s, daily, low, high, daily * 365)


def length_of_time(seconds: float) -> str:
    if seconds >= 2 * DAY_S:
        return f"{round(seconds / DAY_S, 1):,g} days"
    for unit, size in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(int(seconds / size), unit)
    return counted(int(seconds), "second")


def _cube_root_bound(count: float, z: float) -> float:
    return count * (1 - 1 / (9 * count) + z / (3 * math.sqrt(count))) ** 3
