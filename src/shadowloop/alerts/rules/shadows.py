"""`shadow_stopped`: live runs keep coming, and a candidate or control answers none of them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shadowloop.alerts import links
from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules.queries import query
from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Derived
from shadowloop.records.alert_settings import ShadowStopped
from shadowloop.records.words import counted
from shadowloop.shadow.pairings import Pairing, candidates_of, controls_of
from shadowloop.shadow.served import served_since_us

_NEWEST_RUNS = 20_000  # enough to hold a few conversations of a 0.1% sample
_OTHER_VERSIONS = 10  # times as many of them: beside a canary, the reference's runs are sparse
_CAUSES = {
    "failed": "its calls fail",
    "skipped": "their steps cannot be mirrored, and `shadowloop doctor` says why",
    "over_budget": "its budget for the day is spent, and budget_usd_per_day raises it",
    None: "it has not got to them",
}


def shadow_stopped(
    derived: Derived, agent: str, rule: ShadowStopped, now_s: float
) -> Iterator[Signal]:
    config = derived.config
    if not (config.agent(agent).candidates or config.agent(agent).control):
        return
    references = {
        row["agent"]: row["reference"] for row in query(derived, "references", ["agents"])
    }
    for pairing in (
        *candidates_of(agent, config),
        # A default control that cannot be had is no emergency, and the verdict tells of it.
        *(
            each
            for each in controls_of(agent, config, references.get(agent))
            if not each.is_default
        ),
    ):
        if (since_us := served_since_us(derived, pairing.digest(config))) is not None:
            unanswered = query(
                derived,
                "unanswered",
                ("runs", "agents", "shadow_steps"),
                agent=agent,
                candidate=pairing.name,
                definition=pairing.candidate.definition,
                since_s=since_us / 1e6,
                until_s=now_s - rule.wait_s,
                most=_NEWEST_RUNS,
            )
            yield from _judge(pairing, unanswered, rule)


def _judge(pairing: Pairing, unanswered: Sequence[Row], rule: ShadowStopped) -> Iterator[Signal]:
    owed = [run for run in unanswered if pairing.why_left_out(run) is None]
    of_reference = [run for run in owed if run["is_reference"]]
    if not rule.over_budget and any(run["result"] == "over_budget" for run in of_reference):
        return
    if (missed := _conversations(of_reference)) >= rule.missed_conversations:
        [(result, _)] = Counter(run["result"] for run in of_reference).most_common(1)
        cause = _CAUSES[result]
    elif (missed := _conversations(owed)) >= _OTHER_VERSIONS * rule.missed_conversations:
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
        link=links.runs(pairing.agent, min(run["started_s"] for run in owed)),
    )


def _conversations(runs: Sequence[Row]) -> int:
    return len({run["conversation_key"] for run in runs})
