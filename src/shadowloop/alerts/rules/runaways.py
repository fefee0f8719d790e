"""`runaway`: a run that tripped a rule and is still going, since no breaker stopped it."""

from collections.abc import Iterator

from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules.traffic import Traffic
from shadowloop.analytics.links import run_link
from shadowloop.records.alert_settings import Runaway


def runaway(traffic: Traffic, rule: Runaway, now_s: float) -> Iterator[Signal]:
    going = []
    for run in traffic.runs:
        if not run.complete and run.active_s >= now_s - rule.window_s:
            # A run can pass a limit on its context and still be sound; `trip_rate` counts those.
            trips = [
                each
                for each in run.findings
                if not each.is_assertion and each.rule != "context_growth"
            ]
            if trips and run.steps - (trips[0].step or 0) >= rule.steps_past_trip:
                going.append((run, trips[0]))
    if going:
        run, trip = max(going, key=lambda each: each[0].steps)
        others = f", and {len(going) - 1:,} more like it" if len(going) > 1 else ""
        yield Signal(
            rule="runaway",
            agent=traffic.agent,
            summary=(
                f"{traffic.agent} has a run still going at step {run.steps:,} that tripped "
                f"{trip.rule} at step {trip.step or 0:,}{others}"
            ),
            value=len(going),
            link=run_link(run.run_id),
        )
