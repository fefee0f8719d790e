"""How often `trip_rate` fires on unchanged traffic, and how soon on a surge. Seeded."""

from collections.abc import Iterator

import numpy as np

from shadowloop.server.alerts.rules.rates import trip_rate
from shadowloop.server.alerts.rules.traffic import (
    BASELINE_LAG_S,
    DAY_S,
    NEWEST_RUNS,
    RECENT_S,
    WEEK_S,
    FindingBaseline,
    LiveFinding,
    LiveRun,
    LiveTraffic,
    TrafficBaseline,
)
from shadowloop.server.config.alerts import TripRateRule

RULE = TripRateRule()
TRIP = (LiveFinding("repeated_call", 5, False),)
SURGE_RATE = 0.5
DAYS = {10: 3000, 1000: 200, 100_000: 2}  # by runs a day


def firing(
    a_day: int, usual: float, rate: float, days: float, seed: int
) -> Iterator[tuple[float, int]]:
    """After a usual week: the time and the number of each run whose trip makes the rule fire."""
    random = np.random.default_rng(seed)
    week = 7 * a_day
    times_s = np.cumsum(random.exponential(DAY_S / a_day, week + int(days * a_day)))
    tripped = random.random(len(times_s)) < np.where(np.arange(len(times_s)) < week, usual, rate)
    trips_s = times_s[tripped]
    runs: dict[int, LiveRun] = {}
    for index in np.flatnonzero(tripped[week:]) + week:
        now_s = times_s[index]
        edges_s = now_s - WEEK_S, now_s - BASELINE_LAG_S
        first, last = np.searchsorted(times_s, edges_s)
        past_s = trips_s[slice(*np.searchsorted(trips_s, edges_s))]
        found = (
            [FindingBaseline("repeated_call", False, len(past_s), past_s[0])] if len(past_s) else []
        )
        oldest = max(index - NEWEST_RUNS, int(np.searchsorted(times_s, now_s - RECENT_S)) - 1)
        runs = {
            earlier: runs.get(earlier)
            or LiveRun(
                str(earlier),
                str(earlier),
                *[float(times_s[earlier])] * 2,
                findings=TRIP * int(tripped[earlier]),
            )
            for earlier in range(index, oldest, -1)
        }
        past = TrafficBaseline(edges_s[1], int(last - first), times_s[first], None, found)
        if any(trip_rate(LiveTraffic("agent", list(runs.values()), past), RULE, now_s)):
            yield now_s, index - week + 1


def false_alerts(a_day: int, usual: float, days: float, seed: int = 0) -> int:
    moments_s = [-np.inf, *(now_s for now_s, _ in firing(a_day, usual, usual, days, seed))]
    return int((np.diff(moments_s) > RULE.window_s + RULE.keep_firing_s).sum())


def runs_until_noticed(a_day: int, usual: float, seed: int) -> float:
    return next((runs for _, runs in firing(a_day, usual, SURGE_RATE, 500 / a_day, seed)), np.inf)


def main() -> None:
    print("| runs a day | usual trip rate | false alerts | runs until 50% is noticed |")
    print("| --- | --- | --- | --- |")
    for a_day, days in DAYS.items():
        for usual in (0.001, 0.03):
            noticed = np.median([runs_until_noticed(a_day, usual, seed) for seed in range(21)])
            alerts = f"{false_alerts(a_day, usual, days)} in {days:,} days"
            print(f"| {a_day:,} | {usual:.1%} | {alerts} | {noticed:g} |", flush=True)


if __name__ == "__main__":
    main()
