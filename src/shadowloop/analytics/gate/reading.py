"""Read the gate: find a candidate's evidence in the store, and decide on it."""

import dataclasses
import difflib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from shadowloop.analytics import notes, queries
from shadowloop.analytics.gate.conversations import Conversations, Flags
from shadowloop.analytics.gate.decision import Decider
from shadowloop.analytics.gate.kept import Kept
from shadowloop.analytics.gate.rulings import Observed, Ruling, Subject
from shadowloop.analytics.gate.shadows import Shadowing, load_shadows, newest_definition
from shadowloop.analytics.queries import ANALYSING, Connection, Queries, Row, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Agent
from shadowloop.records.rule_names import RULES, WARNING_RULES

_SQL = Queries("shadowloop.analytics.gate")
_HUMAN = "human"
TRIP_RULES = [rule for rule in RULES if rule not in WARNING_RULES]
_BLOCKED_RULES = ["blocked_connection", "blocked_write", "hosted_tool"]
_KEPT: Kept[Decider] = Kept(most=64)


def read_gate(
    derived: Derived,
    agent: str,
    candidate: str,
    reference: str | None = None,
    now_s: float | None = None,
) -> Ruling:
    """`reference` defaults to the agent's. Whatever is not in the store is a hold, not an error.

    With the same `derived`, it is cheap to call again until the store changes.
    """
    settings = derived.config.agent(agent)
    subject = Subject(agent=agent, candidate=candidate, reference=reference)

    def clock() -> float:
        return time.time() if now_s is None else now_s

    def read() -> Decider:
        read_s = clock()
        found = with_views(
            derived, lambda views: observe(views, subject, settings, read_s), ANALYSING
        )
        return Decider(found, settings.gate, read_s)

    return _KEPT.get(derived, subject, read, lambda kept: kept.holds_at(clock())).ruling(clock())


def observe(
    connection: Connection, subject: Subject, settings: Agent, now_s: float
) -> Observed | Ruling:
    """A ruling where there is nothing to observe. A candidate with shadows is judged on those."""
    known = _SQL.rows(connection, "reference", agent=subject.agent)
    if not known:
        versions = queries.rows(connection, "known_versions")
        return Ruling.without_evidence(subject, notes.no_such_agent(subject.agent, versions))
    incumbent = known[0]["reference"]
    reference = subject.reference or incumbent
    subject = replace(subject, reference=reference)
    if subject.candidate == reference:
        reason = (
            f'"{reference}" is the reference, so its further runs are the control; '
            "to gate it against itself, run it under another name too"
        )
        return Ruling.without_evidence(subject, reason)
    if unknown := _unknown_name(connection, subject, settings):
        return Ruling.without_evidence(subject, unknown)

    _SQL.execute(connection, "broken_assertions")
    stored = _SQL.rows(connection, "definitions", agent=subject.agent)
    configured = settings.candidates.get(subject.candidate)
    if newest := newest_definition(stored, subject.candidate, configured):
        mirrored = incumbent if reference == _HUMAN else reference
        shadowing = _shadowing(newest, stored, subject, mirrored, settings)
        expires_s = load_shadows(connection, shadowing, TRIP_RULES, now_s)
        subject = replace(
            subject,
            basis="step shadows" if newest["mode"] == "step" else "run shadows",
            definition=shadowing.definition,
        )
        return _observed(connection, subject, settings, shadowing.awaits_control, expires_s)
    if newest_definition(stored, subject.candidate, None):
        reason = f'"{subject.candidate}" was edited, which restarts its test, and has no runs since'
        return Ruling.without_evidence(subject, reason)
    if reference != incumbent:
        reason = (
            f'"{subject.candidate}" has no shadows, and trials are compared only with the agent\'s '
            f'reference, "{incumbent}"; set reference = "{reference}" in its configuration'
        )
        return Ruling.without_evidence(subject, reason)
    _load_trials(connection, subject)
    return _observed(connection, replace(subject, basis="trials"), settings)


def _shadowing(
    newest: Row, stored: Sequence[Row], subject: Subject, mirrored: str, settings: Agent
) -> Shadowing:
    controls = (*settings.control, settings.candidates.get(mirrored))
    control = next((each for each in controls if each and each.mode == newest["mode"]), None)
    in_mode = [row for row in stored if row["mode"] == newest["mode"]]
    stored_control = newest_definition(in_mode, mirrored, control)
    can_have_control = mirrored == subject.reference
    return Shadowing(
        agent=subject.agent,
        candidate=subject.candidate,
        definition=newest["definition"],
        reference=subject.reference or mirrored,
        mirrored=mirrored,
        configured=settings.candidates.get(subject.candidate),
        control_definition=(
            stored_control["definition"] if stored_control and can_have_control else None
        ),
        awaits_control=control is not None and can_have_control,
        evidence=settings.gate.evidence,
    )


def _load_trials(connection: Connection, subject: Subject) -> None:
    sides = {"candidate": subject.candidate, "reference": subject.reference}
    _SQL.execute(connection, "trial_comparisons", agent=subject.agent, **sides)
    _SQL.execute(connection, "trial_members", agent=subject.agent)
    _SQL.execute(connection, "trial_totals", trip_rules=TRIP_RULES)
    _SQL.execute(connection, "trial_tables")


def _observed(
    connection: Connection,
    subject: Subject,
    settings: Agent,
    awaits_control: bool = False,
    expires_s: float = math.inf,
) -> Observed | Ruling:
    [overall] = _SQL.rows(connection, "overall", blocked_rules=_BLOCKED_RULES)
    if not overall["conversations"]:
        reason = (
            f'"{subject.candidate}" has no runs that are paired with "{subject.reference}": that '
            "needs a shadow, or trials with the same `case` as the reference's"
        )
        return Ruling.without_evidence(replace(subject, basis=None), reason)
    findings = _SQL.rows(connection, "findings")
    found = {row["rule"]: row["runs"] for row in findings if not row["is_assertion"]}
    return Observed(
        subject=subject,
        conversations=_conversations(connection, settings),
        has_control=awaits_control or overall["has_control"],
        trips={rule: runs for rule, runs in found.items() if rule in TRIP_RULES},
        blocked={rule: runs for rule, runs in found.items() if rule in _BLOCKED_RULES},
        assertions={row["rule"]: row["runs"] for row in findings if row["is_assertion"]},
        blocked_runs=overall["blocked_runs"],
        last_shadow_s=overall["last_shadow_s"],
        expires_s=expires_s,
    )


def _conversations(connection: Connection, settings: Agent) -> Conversations:
    _SQL.execute(connection, "weighed")
    found = _SQL.table(connection, "conversations", evidence=settings.gate.evidence)
    columns = {
        field.name: found[field.name].cast("bool" if field.type == Flags else "float64").to_numpy()
        for field in dataclasses.fields(Conversations)
    }
    return Conversations(**columns)


def _unknown_name(connection: Connection, subject: Subject, settings: Agent) -> str | None:
    stored = {row["version"] for row in _SQL.rows(connection, "versions", agent=subject.agent)}
    for role, name, names in (
        ("reference", subject.reference or "", stored | {_HUMAN}),
        ("candidate", subject.candidate, {*stored, *settings.candidates} - {subject.reference}),
    ):
        if name not in names:
            said = f'the {role} "{name}" has no runs'
            near = difflib.get_close_matches(name, names, n=1)
            return f'{said}; did you mean "{near[0]}"?' if near else said
    return None
