"""The rules on activity: `runaway`, `silent` and `shadow_stopped`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shadowloop.records.errors import counted, duration
from shadowloop.server.alerts.alert import Signal, runs_link
from shadowloop.server.alerts.rules.traffic import DAY_S, WEEK_S, LiveTraffic, TrafficRate, query
from shadowloop.server.analytics.links import run_link
from shadowloop.server.analytics.queries import Row
from shadowloop.server.config.alerts import RunawayRule, ShadowStoppedRule, SilentRule
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import (
    Experiment,
    active_since_us,
    candidates_of,
    controls_of,
)

_MIN_HISTORY_S = 3600
"""An agent that ran for less than this was only being tried out, so its silence means nothing."""

_QUIET_S = 60
"""A run with no step for this long may have been killed, which sends no end."""

_NEWEST_RUNS = 20_000
"""How many runs are read. This is enough to hold a few conversations of a 0.1% sample."""

_OTHER_VERSIONS_FACTOR = 10
"""How many times as many conversations of other versions must be missed.

Beside a canary, the reference's runs are sparse.
"""

_CAUSES = {
    "failed": "its calls fail",
    "skipped": "their steps cannot be mirrored, and `shadowloop doctor` says why",
    "over_budget": "its budget for the day is spent, and budget_usd_per_day raises it",
    None: "it has not got to them",
}


def runaway(traffic: LiveTraffic, rule: RunawayRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if runs that tripped a breaker rule are still going. It names the longest."""
    running = []
    for run in traffic.runs:
        if not run.has_ended and run.active_s >= now_s - rule.window_s:
            # A run can pass a limit on its context and still be sound; `trip_rate` counts those.
            trips = [
                finding
                for finding in run.findings
                if not finding.is_assertion and finding.rule != "context_growth"
            ]
            if trips and run.steps - (trips[0].step or 0) >= rule.steps_past_trip:
                running.append((run, trips[0]))
    if running:
        run, trip = max(running, key=lambda pair: pair[0].steps)
        others = f", and {len(running) - 1:,} more like it" if len(running) > 1 else ""
        subject = f"{traffic.agent} {run.version or ''}".rstrip()
        tripped = f"that tripped {trip.rule} at step {trip.step or 0:,}"
        ended = f"{subject} had a run {tripped} and went on to at least step {run.steps:,}{others}"
        going = f"{subject} has a run still going at step {run.steps:,} {tripped}{others}"
        yield Signal(
            rule="runaway",
            agent=traffic.agent,
            summary=going if now_s - run.active_s < _QUIET_S else ended,
            later_summary=ended,
            value=len(running),
            link=run_link(run.run_id),
        )


def silent(rate: TrafficRate, rule: SilentRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if the agent has been quiet for a time in which it is usually busy."""
    quiet_s = now_s - rate.last_s
    if not rule.at_least_s <= quiet_s < rule.forget_after_s:
        return
    missed = _expected_conversations(rate, quiet_s)
    if missed >= rule.missed_conversations:
        yield Signal(
            rule="silent",
            agent=rate.agent,
            summary=(
                f"{rate.agent} has sent nothing for {duration(quiet_s)}, in which it usually "
                f"has {counted(missed, 'conversation')}"
            ),
            value=round(quiet_s),
            link=runs_link(rate.agent),
        )


def _expected_conversations(rate: TrafficRate, quiet_s: float) -> int:
    """Return how many conversations the agent would usually have begun while it was quiet.

    That is the fewest in the same hours of earlier weeks, or else of earlier days, or else just
    before.
    """
    history_s = rate.last_s - rate.minutes_s[0]
    if history_s < _MIN_HISTORY_S:
        return 0
    weeks = [back_s for back_s in (WEEK_S, 2 * WEEK_S) if back_s <= history_s]
    days = [day * DAY_S for day in range(1, 7) if quiet_s <= day * DAY_S <= history_s]
    earlier: Sequence[float] = weeks or days or [quiet_s]
    return min(
        rate.between(rate.last_s - back_s, rate.last_s - back_s + quiet_s) for back_s in earlier
    )


def shadow_stopped(
    warehouse: Warehouse, agent: str, rule: ShadowStoppedRule, now_s: float
) -> Iterator[Signal]:
    """Yield a signal for each candidate or control that has stopped answering."""
    config = warehouse.config
    if not (config.agent(agent).candidates or config.agent(agent).control):
        return
    references = {
        row["agent"]: row["reference"] for row in query(warehouse, "references", ["agents"])
    }
    for pairing in (
        *candidates_of(agent, config),
        # A default control that cannot be had is no emergency, and the verdict tells of it.
        *(
            control
            for control in controls_of(agent, config, references.get(agent))
            if not control.is_default
        ),
    ):
        if (since_us := active_since_us(warehouse, pairing.digest(config))) is not None:
            unanswered = query(
                warehouse,
                "unanswered",
                ("runs", "agents", "shadow_steps"),
                agent=agent,
                candidate=pairing.name,
                definition=pairing.candidate.definition,
                since_s=since_us / 1e6,
                until_s=now_s - rule.wait_s,
                max_runs=_NEWEST_RUNS,
            )
            yield from _stopped_signal(pairing, unanswered, rule)


def _stopped_signal(
    pairing: Experiment, unanswered: Sequence[Row], rule: ShadowStoppedRule
) -> Iterator[Signal]:
    due = [run for run in unanswered if pairing.why_left_out(run) is None]
    of_reference = [run for run in due if run["is_reference"]]
    if not rule.over_budget and any(run["result"] == "over_budget" for run in of_reference):
        return
    if (missed := _count_conversations(of_reference)) >= rule.missed_conversations:
        [(result, _)] = Counter(run["result"] for run in of_reference).most_common(1)
        cause = _CAUSES[result]
    elif (
        missed := _count_conversations(due)
    ) >= _OTHER_VERSIONS_FACTOR * rule.missed_conversations:
        cause = "they are of another version than the reference"
    else:
        return
    yield Signal(
        rule="shadow_stopped",
        agent=pairing.agent,
        labels={"candidate": pairing.title},
        summary=(
            f"{pairing.title} has answered none of {pairing.agent}'s last "
            f"{counted(missed, 'conversation')}: {cause}"
        ),
        value=missed,
        link=runs_link(pairing.agent, min(run["started_s"] for run in due)),
    )


def _count_conversations(runs_link: Sequence[Row]) -> int:
    return len({run["conversation_key"] for run in runs_link})
