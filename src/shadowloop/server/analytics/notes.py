"""Notes that a reader needs before trusting the figures: what was refused, skipped or unpaid.

The parameter `known` is always the rows of `known_versions.sql`.
"""

import difflib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shadowloop.records.errors import counted, listed
from shadowloop.records.prices import assumed_price_note, usd_text
from shadowloop.rules.prices import PriceList
from shadowloop.server.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.server.config.candidates import EndpointSettings
from shadowloop.server.config.root import DEFAULTS, Config
from shadowloop.server.config.store import TOO_MANY_AGENTS, TOO_MANY_TRACES
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON, utc_day
from shadowloop.server.pipeline.warehouse import Warehouse

_MAX_NAMED = 8
_BUDGET_TABLES = (
    "charges",
    "judge_charges",
    "shadow_steps",
    "judge_questions",
    "judged_runs",
    "runs",
)


def no_such_agent(agent: str, known: Sequence[Row]) -> str:
    """Return the message for an agent that has no runs, with the name that was probably meant."""
    names = sorted({row["agent"] for row in known})
    if not names:
        return f'agent "{agent}" has no runs: the store has no finished runs yet'
    near = difflib.get_close_matches(agent, names, n=1)
    total_runs = sum(row["runs"] for row in known)
    advice = f'did you mean "{near[0]}"?' if near else f"the agents are {', '.join(names[:20])}"
    return f'agent "{agent}" has no runs, among {total_runs:,} in the store; {advice}'


def why_nothing_to_mirror(agent: str, config: Config, known: Sequence[Row]) -> str | None:
    """Return why the agent's reference has no runs to mirror, or None if it has some."""
    versions = [row for row in known if row["agent"] == agent]
    if not versions:
        return no_such_agent(agent, known)
    if any(row["is_reference"] for row in versions):
        return None
    names = ", ".join(row["version"] or "unversioned" for row in versions)
    runs = sum(row["runs"] for row in versions)
    return (
        f'the reference "{config.agent(agent).reference}" of agent "{agent}" has no runs, so '
        f"nothing is mirrored or compared; it has {counted(runs, 'run')} of {names}"
    )


def configuration_notes(config: Config, known: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Yield the name of each configured agent that cannot work with the stored runs, and why."""
    recorded = {row["agent"] for row in known}
    without_table = recorded - config.agents.keys()
    for name, agent in config.agents.items():
        asks_models = agent.candidates or agent.assertions.judged
        looks_misspelt = difflib.get_close_matches(name, without_table, cutoff=0.8)
        matters = name != DEFAULTS and (asks_models or name in recorded or looks_misspelt)
        if matters and (reason := why_nothing_to_mirror(name, config, known)):
            yield name, reason


def replay_notes(replayed: Sequence[Row], known: Sequence[Row]) -> Iterator[str]:
    """Yield a note for each agent that has no figures because it was only ever replayed."""
    recorded = {row["agent"] for row in known}
    for row in replayed:
        if row["agent"] not in recorded:
            yield (
                f'agent "{row["agent"]}" has only {counted(row["runs"], "run")} of source replay, '
                "which these figures leave out; `shadowloop scores` scores what `replay` played"
            )


def left_out_note(candidate: str, steps_by_name: Counter[str]) -> str:
    """Return a note on what a candidate's requests lacked of the reference's."""
    commonest = sorted(steps_by_name.items(), key=lambda entry: (-entry[1], entry[0]))
    named = [f"{name} ({counted(steps, 'step')})" for name, steps in commonest[:_MAX_NAMED]]
    if more := len(commonest) - len(named):
        named.append(f"{more:,} more")
    return f"{candidate} was asked without what could not be sent to it: {listed(named)}"


def coverage_notes(coverage: Sequence[Row]) -> Iterator[str]:
    """Yield the three commonest reasons why each candidate's steps have no answer."""
    shown: dict[tuple[str, str], int] = {}
    chosen = {_agent_and_candidate(row) for row in coverage if row["result"] != "left_out"}
    for row in coverage:
        key = _agent_and_candidate(row)
        if row["result"] == "answered" and row["masked_steps"]:
            yield (
                f"in {counted(row['masked_steps'], 'step')} of {key[0]}, {key[1]} saw masks "
                "where the reference saw the values"
            )
        if row["left_out"]:
            yield f"in {key[0]}, {left_out_note(key[1], Counter(dict(row['left_out'])))}"
        # Steps that were left out on purpose are worth a note only when no others were chosen.
        is_intended = row["result"] == "left_out" and key in chosen
        if row["result"] != "answered" and not is_intended and shown.setdefault(key, 0) < 3:
            shown[key] += 1
            what = "with no answer from" if row["result"] == "failed" else "not mirrored to"
            yield f"{counted(row['steps'], 'step')} of {key[0]} {what} {key[1]}: {row['reason']}"


def _agent_and_candidate(row: Row) -> tuple[str, str]:
    """Return the names of a row, with the mode, since a control has one name in both modes."""
    return row["agent"], row["candidate"] + (" in run mode" if row["mode"] == "run" else "")


def decision_notes(unmatched: Sequence[Row]) -> Iterator[str]:
    """Yield a note on operators' decisions that match no run."""
    for row in unmatched:
        cases = f"{counted(row['cases'], 'case')} of {row['agent']}"
        yield f'operators decided {cases} with no run to compare, such as "{row["example"]}"'


def feedback_notes(unmatched: Sequence[Row]) -> Iterator[str]:
    """Yield a note on feedback that matches no run."""
    for row in unmatched:
        yield (
            f"feedback on {counted(row['pieces'], 'id')} of {row['agent']} matches no run, such as "
            f'"{row["example"][:100]}"; if the runs have ended, check the agent and the ids'
        )


def read_feedback_notes(warehouse: Warehouse) -> list[str]:
    """Return the notes on the store's feedback that matches no run."""
    unmatched = with_tables(
        warehouse, ["feedback"], lambda tables: rows(tables, "unmatched_feedback")
    )
    return list(feedback_notes(unmatched))


def column_notes(unmatched: Sequence[Row]) -> Iterator[str]:
    """Yield a note on columns of operators' decisions that match no argument of a tool."""
    for row in unmatched:
        yield (
            f"these columns of operators' decisions for {row['agent']} match no argument of their "
            f"tool, and are not compared: {', '.join(row['names'][:20])}; if one is an argument, "
            "give it that argument's name and import the file again"
        )


def judge_notes(unjudged: Sequence[Row]) -> Iterator[str]:
    """Yield a note on runs that the judge of assertions gave no verdict on."""
    for row in unjudged:
        runs = f"{counted(row['runs'], 'run')} of {row['agent']}"
        yield f"{runs} got no verdict from the judge of assertions: {row['reason']}"


def rejection_notes(rejections: Sequence[Row]) -> Iterator[str]:
    """Yield a note on each kind of data that ingestion refused or limited."""
    for row in rejections:
        if row["reason"] == DEAD_LETTER_REASON:
            yield f"{counted(row['spans'], 'Kafka message')} left out: see the dead-letter topic"
        elif row["reason"] in (TOO_MANY_AGENTS, TOO_MANY_TRACES):
            yield f"{counted(row['spans'], 'run')} shown {row['reason']}"
        else:
            yield f"{counted(row['spans'], row['kind'])} left out: {row['reason']}"


@dataclass(frozen=True)
class BudgetUse:
    """The use of one budget, on the last day on which it was charged."""

    title: str
    candidates: Sequence[str]
    """The candidates whose verdicts depend on this budget."""
    limit_usd: float
    setting: str
    """How to raise the limit, in words."""
    day: int
    """The number of days since 1970 began, in UTC."""
    spent_usd: float
    unpriced_models: Sequence[str]
    waiting: Counter[str]
    """How many steps, questions or runs were left out because the budget ran out."""

    def __str__(self) -> str:
        date = datetime.fromtimestamp(self.day * 86_400, UTC)
        amount = f"{'an assumed ' if self.unpriced_models else ''}{usd_text(self.spent_usd)}"
        spent = f"{amount} of ${self.limit_usd:g} a day was spent on {date:%Y-%m-%d} (UTC)"
        if waiting := [counted(number, unit) for unit, number in self.waiting.items()]:
            spent += f", and {listed(waiting)} went over budget"
        sentence = f"The budget of {self.title}: {spent}. To raise it, {self.setting}"
        return ". ".join([sentence, *map(assumed_price_note, self.unpriced_models)]) + "."


def read_budgets(warehouse: Warehouse, agent: str) -> list[BudgetUse]:
    """Return the use of each budget that the configuration gives this agent."""
    table = warehouse.config.agent(agent)
    if not (table.candidates or table.control or table.judge or table.assertions.judged):
        return []

    def query(connection: Connection) -> list[list[Row]]:
        return [rows(connection, name, agent=agent) for name in ("spending", "over_budget")]

    charges, waiting = with_tables(warehouse, _BUDGET_TABLES, query)
    return list(
        _budget_uses(warehouse.config, agent, charges, [row for row in waiting if row["waiting"]])
    )


def _budget_uses(
    config: Config, agent: str, charges: Sequence[Row], waiting: Sequence[Row]
) -> Iterator[BudgetUse]:
    table, prices = config.agent(agent), PriceList(config.prices)

    def use(
        title: str,
        endpoint: EndpointSettings,
        setting_path: Sequence[str],
        candidates: Sequence[str],
        charged: Sequence[Row],
        left_out: Sequence[Row],
    ) -> BudgetUse:
        day = max((row["day"] for row in charged), default=utc_day(time.time_ns()))
        last_day = [row for row in charged if row["day"] == day]
        models = {model for row in last_day for model in row["models"]}
        counts: Counter[str] = Counter()
        for row in left_out:
            counts[row["work"]] += row["waiting"]
        return BudgetUse(
            title=title,
            candidates=candidates,
            limit_usd=endpoint.budget_usd_per_day,
            setting=config.budget_setting(agent, *setting_path),
            day=day,
            spent_usd=sum(row["usd"] for row in last_day),
            unpriced_models=sorted(
                model for model in models if not prices.knows(model, endpoint.base_url)
            ),
            waiting=counts,
        )

    def waiting_for(definition: str, *units: str) -> list[Row]:
        matching = (row for row in waiting if (row["definition"] or "").startswith(definition))
        return [row for row in matching if row["work"] in units]

    paid_units = ("step",) if table.judge else ("step", "question")
    for name, candidate in table.candidates.items():
        left_out = [
            row
            for row in waiting_for(candidate.definition, *paid_units)
            if row["candidate"] == name
        ]
        if (control := table.control_for(name)) and control not in table.control:
            left_out += waiting_for(control.definition, *paid_units)
        charged = [row for row in charges if row["candidate"] == name]
        yield use(name, candidate, ("candidates", name), [name], charged, left_out)
    for control in table.control:
        peers = [name for name in table.candidates if table.control_for(name) == control]
        charged = [row for row in charges if row["candidate"] not in (None, *table.candidates)]
        title = f"the {control.mode}-mode control"
        yield use(
            title, control, ["control"], peers, charged, waiting_for(control.definition, "step")
        )
    if judge := table.judge:
        charged = [row for row in charges if row["subject"] == "replies"]
        yield use(
            "the judge", judge, ["judge"], [*table.candidates], charged, waiting_for("", "question")
        )
    if rules := table.assertions.judged:
        charged = [row for row in charges if row["subject"] == "runs"]
        setting_path = "assertions", "judged"
        yield use(
            "the judge of assertions", rules, setting_path, [], charged, waiting_for("", "run")
        )


def usual_model(warehouse: Warehouse, agent: str) -> str | None:
    """Return the model that the reference's newest runs ask most, or None if none is recorded."""
    found = with_tables(
        warehouse, ["runs", "agents", "steps"], lambda db: rows(db, "reference_models", agent=agent)
    )
    return found[0]["model"] if found else None
