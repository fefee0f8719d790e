"""Loading two runs or trials with their messages and comparisons."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shadowloop.records.messages import Message, PromptView
from shadowloop.records.runs import Run
from shadowloop.server.analytics.comparing.alignment import (
    LONGEST_TEXT,
    DialogueEntry,
    DialogueStep,
    call_move,
    cut,
)
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.shadows import by_candidate
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse

_LONGEST_INSTRUCTIONS = 40_000


@dataclass(frozen=True)
class RunTexts:
    """By step: the user's new message, the agent's text, and the tools that its model asked for."""

    heard: Mapping[int, str]
    said: Mapping[int, str]
    asked: Mapping[int, set[str]]


def recorded_words(run: Run) -> RunTexts:
    heard, last = {}, None
    for step in run.steps:
        if step.shown and not step.in_tool and (newest := _newest_question(step.shown)):
            if newest != last:
                heard[step.number] = newest[1]
            last = newest
    decisions = {step.number: step.decision for step in run.steps if step.decision}
    return RunTexts(
        heard,
        {number: decision.text for number, decision in decisions.items()},
        {
            number: {each.name for each in decision.requests}
            for number, decision in decisions.items()
        },
    )


def shadow_words(mirrored: Run, trace: Trace, candidate: str, definition: str) -> RunTexts:
    own = [
        outcome
        for outcome in trace.outcomes
        if (outcome.run_id, outcome.candidate, outcome.definition)
        == (mirrored.run_id, candidate, definition)
    ]
    outcomes = next(by_candidate(mirrored, own), {})
    asked = recorded_words(mirrored).heard
    heard: dict[int, str] = {}
    said: dict[int, str] = {}
    for step in mirrored.steps:
        outcome = outcomes.get(step.step_id)
        if outcome is None or not outcome.is_judged or outcome.step_id != step.step_id:
            continue
        first, texts = step.number, [outcome.text]
        if outcome.play:
            first, texts = len(said) + 1, [each.text for each in outcome.play.steps]
            texts[-1:] = [outcome.text or text for text in texts[-1:]]
        said.update(enumerate(texts, start=first))
        if step.number in asked:
            heard[first] = asked[step.number]
    return RunTexts(heard, said, {})


def instructions(shown: PromptView) -> list[DialogueStep]:
    messages = [*shown.system, *(each for each in shown.messages if _instructs(each))]
    text = cut("\n\n".join(each.text for each in messages), _LONGEST_INSTRUCTIONS)
    return [DialogueStep(DialogueEntry(kind="system", text=text))] if text else []


def history(messages: Sequence[Message], agent: AgentConfig) -> Iterator[DialogueStep]:
    """A prompt's messages, less its instructions."""
    for message in messages:
        for result in message.results:
            yield DialogueStep(DialogueEntry(kind="result", text=cut(result.content)))
        if message.text and not _instructs(message):
            is_reply = message.role == "assistant"
            yield DialogueStep(
                DialogueEntry(kind="reply" if is_reply else "user", text=cut(message.text))
            )
        for request in message.requests:
            yield call_move(request.name, request.arguments, agent)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")


def _newest_question(shown: PromptView) -> tuple[int, str] | None:
    places = (place for place in reversed(range(shown.length)) if shown.history[place].opens_turn)
    place = next(places, None)
    return None if place is None else (place, shown.history[place].text)


_SQL = Queries("shadowloop.server.analytics.comparing")
_TABLES = ("runs", "trial_runs", "steps", "tool_calls", "findings", "comparisons", "reviews")
_NO_WORDS = RunTexts({}, {}, {})

# What the two sides have in common: a step's prompt, each turn's history, or only the case.
Basis = Literal["step", "turn", "case"]


class PairKey(NamedTuple):
    reference_run_id: str
    candidate_run_id: str
    step: int | None = None


@dataclass(frozen=True)
class _Stored:
    run: Row
    members: Sequence[Row]
    steps: Sequence[Row]
    calls: Sequence[Row]
    findings: Sequence[Row]


@dataclass(frozen=True, kw_only=True)
class ComparedSide:
    """`run` is the first of `members`. `recorded` is that run, or the one that it mirrors."""

    run: Row
    members: Sequence[Row]
    findings: Sequence[Row]
    moves: Sequence[DialogueStep]
    recorded: Run | None


@dataclass(frozen=True, kw_only=True)
class RunPair:
    basis: Basis
    agent: AgentConfig
    reference: ComparedSide
    candidate: ComparedSide
    comparisons: Sequence[Row]


def load_pairing(
    warehouse: Warehouse, reference_run_id: str, candidate_run_id: str
) -> RunPair | None:
    """None where the store lacks either run."""

    def read(tables: Connection) -> tuple[Basis, _Stored, _Stored, list[Row]] | None:
        runs = [
            _SQL.rows(tables, "run", run_id=each) for each in (reference_run_id, candidate_run_id)
        ]
        if not all(runs):
            return None
        [theirs], [ours] = runs
        basis: Basis = "case"
        if ours["mirrored_run_id"] == reference_run_id:
            basis = "step" if ours["mode"] == "step" else "turn"
        pairs = _SQL.rows(
            tables, "comparisons", reference=reference_run_id, candidate=candidate_run_id
        )
        return basis, _stored(tables, theirs, basis), _stored(tables, ours, basis), pairs

    found = with_tables(warehouse, _TABLES, read, BROWSING)
    if found is None:
        return None
    basis, theirs, ours, comparisons = found
    agent = warehouse.config.agent(theirs.run["agent"])
    trace_ids = {member["trace_id"] for member in (*theirs.members, *ours.members)}
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, trace_ids), traces)

    def side(stored: _Stored, column: str) -> ComparedSide:
        moves = list(_moves(stored, traces, agent, only_asked=basis == "step"))
        return ComparedSide(
            run=stored.run,
            members=stored.members,
            findings=stored.findings,
            moves=_with_counts(moves, comparisons, column, agent, by_step=basis == "step"),
            recorded=_recorded(stored.run, traces),
        )

    return RunPair(
        basis=basis,
        agent=agent,
        reference=side(theirs, "missed"),
        candidate=side(ours, "extra"),
        comparisons=comparisons,
    )


def _stored(tables: Connection, run: Row, basis: Basis) -> _Stored:
    names = {name: run[name] for name in ("agent", "case_id", "run_id")}
    members = _SQL.rows(tables, "members", **names, alone=basis != "case")
    run_ids = [member["run_id"] for member in members]
    revisions = [member.pop("revision") for member in members]
    within = {"oldest": min(revisions, default=0), "newest": max(revisions, default=0)}
    return _Stored(
        run,
        members,
        _SQL.rows(tables, "steps", **within, run_ids=run_ids),
        _SQL.rows(tables, "calls", **within, run_ids=run_ids, longest=LONGEST_TEXT),
        _SQL.rows(tables, "findings", run_ids=run_ids),
    )


def _recorded(member: Row, traces: dict[str, Trace]) -> Run | None:
    trace, run_id = traces.get(member["trace_id"]), member["mirrored_run_id"] or member["run_id"]
    return next((run for run in trace.runs if run.run_id == run_id), None) if trace else None


def _words(member: Row, opening: Row, traces: dict[str, Trace]) -> RunTexts:
    run = _recorded(member, traces)
    if run and member["mirrored_run_id"]:
        return shadow_words(run, traces[run.trace_id], opening["version"], opening["definition"])
    return recorded_words(run) if run else _NO_WORDS


def _moves(
    stored: _Stored, traces: dict[str, Trace], agent: AgentConfig, *, only_asked: bool
) -> Iterator[DialogueStep]:
    """Step mode compares what a model asked for, so `only_asked` drops the code's own calls."""
    calls, steps = defaultdict(list), defaultdict(list)
    for call in stored.calls:
        calls[call["run_id"], call["step"]].append(call)
    for step in stored.steps:
        steps[step["run_id"]].append(step)
    for member in stored.members:
        run_id, words = member["run_id"], _words(member, stored.run, traces)
        first_turn = steps[run_id][0]["turn"] if steps[run_id] else None
        for step in [{"step": None, "turn": first_turn, "error": None}, *steps[run_id]]:
            number = step["step"]
            texts = (
                DialogueEntry(kind="user", text=cut(words.heard.get(number))),
                DialogueEntry(kind="reply", text=cut(words.said.get(number))),
                DialogueEntry(kind="error", text=cut(step["error"])),
            )
            moves = [DialogueStep(entry) for entry in texts if entry.text]
            asked = words.asked.get(number) if only_asked else None
            moves += [
                call_move(call["tool"], call["arguments"], agent).changed(
                    text=cut(call["result"]), failed=call["failed"], effect=call["effect"]
                )
                for call in calls[run_id, number]
                if asked is None or call["tool"] in asked
            ]
            for move in moves:
                yield move.changed(run_id=run_id, step=number, turn=step["turn"])


def _with_counts(
    moves: Sequence[DialogueStep],
    comparisons: Sequence[Row],
    column: str,
    agent: AgentConfig,
    *,
    by_step: bool,
) -> list[DialogueStep]:
    """A differing call that is in no step, such as a sub-agent's, is put at the end."""
    differing = [
        call_move(call["tool"], json.dumps(call["arguments"]), agent).changed(step=pair["step"])
        for pair in comparisons
        for call in json.loads(pair[column])
    ]
    unfound = Counter((move.entry.step, move.call) for move in differing)

    def counted(move: DialogueStep) -> DialogueStep:
        key = move.entry.step if by_step else None, move.call
        if not unfound[key] or (move.entry.failed and not by_step):
            return move
        unfound[key] -= 1
        return move.changed(counts=True)

    # Of equal calls it is the last that is one too many.
    found = [counted(move) for move in reversed(moves)][::-1]
    turn = moves[-1].entry.turn if moves else None
    rest = (counted(move.changed(turn=turn)) for move in differing)
    return found + [move for move in rest if move.entry.counts]


def grouped(moves: Sequence[DialogueStep], basis: Basis) -> dict[int | None, list[DialogueStep]]:
    """By the step or the turn in which the two sides were given the same."""
    groups: dict[int | None, list[DialogueStep]] = defaultdict(list)
    for move in moves:
        key = {"step": move.entry.step, "turn": move.entry.turn, "case": None}[basis]
        groups[key].append(move)
    return groups
