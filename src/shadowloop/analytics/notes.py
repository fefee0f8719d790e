"""What a reader must know before trusting the figures: what was refused, skipped or misnamed."""

import difflib
from collections.abc import Iterator, Sequence

from shadowloop.analytics.queries import Row
from shadowloop.records.capacity import CROWDED_AGENTS, CROWDED_CONVERSATION
from shadowloop.records.config import DEFAULTS, Config
from shadowloop.records.outcomes import DEAD_LETTER_REASON
from shadowloop.records.words import counted


def no_such_agent(agent: str, known: Sequence[Row]) -> str:
    names = sorted({row["agent"] for row in known})
    if not names:
        return f'agent "{agent}" has no runs: the store has no finished runs yet'
    near = difflib.get_close_matches(agent, names, n=1)
    others = sum(row["runs"] for row in known)
    advice = f'did you mean "{near[0]}"?' if near else f"the agents are {', '.join(names[:20])}"
    return f'agent "{agent}" has no runs, among {others:,} in the store; {advice}'


def why_nothing_to_mirror(agent: str, config: Config, known: Sequence[Row]) -> str | None:
    """`known` are the rows of `known_versions.sql`."""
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
    """Each agent whose table cannot work with what has arrived, and why."""
    recorded = {row["agent"] for row in known}
    without_table = recorded - config.agents.keys()
    for name, agent in config.agents.items():
        asks_models = agent.candidates or agent.assertions.judged
        looks_misspelt = difflib.get_close_matches(name, without_table, cutoff=0.8)
        matters = name != DEFAULTS and (asks_models or name in recorded or looks_misspelt)
        if matters and (reason := why_nothing_to_mirror(name, config, known)):
            yield name, reason


def replay_notes(replayed: Sequence[Row], known: Sequence[Row]) -> Iterator[str]:
    """Why an agent that was only ever replayed has no figures."""
    recorded = {row["agent"] for row in known}
    for row in replayed:
        if row["agent"] not in recorded:
            yield (
                f'agent "{row["agent"]}" has only {counted(row["runs"], "run")} of source replay, '
                "which these figures leave out; `shadowloop scores` scores what `replay` played"
            )


def coverage_notes(coverage: Sequence[Row]) -> Iterator[str]:
    """The three commonest reasons for which each candidate's steps have no answer."""
    shown: dict[tuple[str, str], int] = {}
    chosen = {_agent_and_candidate(row) for row in coverage if row["result"] != "left_out"}
    for row in coverage:
        key = _agent_and_candidate(row)
        if row["result"] == "answered" and row["masked_steps"]:
            yield (
                f"in {counted(row['masked_steps'], 'step')} of {key[0]}, {key[1]} saw masks "
                "where the reference saw the values"
            )
        # Steps that were left out on purpose are worth a note only when no others were chosen.
        is_meant = row["result"] == "left_out" and key in chosen
        if row["result"] != "answered" and not is_meant and shown.setdefault(key, 0) < 3:
            shown[key] += 1
            what = "with no answer from" if row["result"] == "failed" else "not mirrored to"
            yield f"{counted(row['steps'], 'step')} of {key[0]} {what} {key[1]}: {row['reason']}"


def _agent_and_candidate(row: Row) -> tuple[str, str]:
    """A control has the same name in both modes."""
    return row["agent"], row["candidate"] + (" in run mode" if row["mode"] == "run" else "")


def decision_notes(unmatched: Sequence[Row]) -> Iterator[str]:
    for row in unmatched:
        cases = f"{counted(row['cases'], 'case')} of {row['agent']}"
        yield f'operators decided {cases} with no run to compare, such as "{row["example"]}"'


def column_notes(unmatched: Sequence[Row]) -> Iterator[str]:
    for row in unmatched:
        yield (
            f"these columns of operators' decisions for {row['agent']} match no argument of their "
            f"tool, and are not compared: {', '.join(row['names'][:20])}; if one is an argument, "
            "give it that argument's name and import the file again"
        )


def judge_notes(unjudged: Sequence[Row]) -> Iterator[str]:
    for row in unjudged:
        runs = f"{counted(row['runs'], 'run')} of {row['agent']}"
        yield f"{runs} got no verdict from the judge of assertions: {row['reason']}"


def rejection_notes(rejections: Sequence[Row]) -> Iterator[str]:
    for row in rejections:
        if row["reason"] == DEAD_LETTER_REASON:
            yield f"{counted(row['spans'], 'Kafka message')} left out: see the dead-letter topic"
        elif row["reason"] in (CROWDED_AGENTS, CROWDED_CONVERSATION):
            yield f"{counted(row['spans'], 'run')} shown {row['reason']}"
        else:
            yield f"{counted(row['spans'], row['kind'])} left out: {row['reason']}"
