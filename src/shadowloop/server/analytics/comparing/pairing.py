"""The loading of two runs or trials, with their messages and their stored comparisons."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shadowloop.records.messages import Message, PromptView
from shadowloop.records.runs import Run
from shadowloop.server.analytics.comparing.alignment import (
    MAX_TEXT_LENGTH,
    ComparableEntry,
    DialogueEntry,
    call_entry,
    truncate,
)
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.analytics.transcript import RunTranscript, is_instruction
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse

_MAX_INSTRUCTIONS_LENGTH = 40_000


_SQL = Queries("shadowloop.server.analytics.comparing")
_TABLES = ("runs", "trial_runs", "steps", "tool_calls", "findings", "comparisons", "reviews")

# What the two sides have in common: a step's prompt, each turn's history, or only the case.
Basis = Literal["step", "turn", "case"]


class PairKey(NamedTuple):
    """The key of one comparison. Only a step-mode comparison has a `step`."""

    reference_run_id: str
    candidate_run_id: str
    step: int | None = None


@dataclass(frozen=True)
class _StoredSide:
    run: Row
    members: Sequence[Row]
    steps: Sequence[Row]
    calls: Sequence[Row]
    findings: Sequence[Row]


@dataclass(frozen=True, kw_only=True)
class ComparedSide:
    """One side of a comparison: a run, or all the runs of a trial."""

    run: Row
    """The first of `members`."""
    members: Sequence[Row]
    findings: Sequence[Row]
    items: Sequence[ComparableEntry]
    recorded: Run | None
    """That run as its trace has it, or the run that it mirrors."""


@dataclass(frozen=True, kw_only=True)
class RunPair:
    """A reference and a candidate, with the rows of `comparisons.sql` for them."""

    basis: Basis
    agent: AgentConfig
    reference: ComparedSide
    candidate: ComparedSide
    comparisons: Sequence[Row]


def load_pairing(
    warehouse: Warehouse, reference_run_id: str, candidate_run_id: str
) -> RunPair | None:
    """Return two runs with all that they said and did, or None if the store lacks either."""

    def read(tables: Connection) -> tuple[Basis, _StoredSide, _StoredSide, list[Row]] | None:
        runs = [
            _SQL.rows(tables, "run", run_id=run_id)
            for run_id in (reference_run_id, candidate_run_id)
        ]
        if not all(runs):
            return None
        [reference], [candidate] = runs
        basis: Basis = "case"
        if candidate["mirrored_run_id"] == reference_run_id:
            basis = "step" if candidate["mode"] == "step" else "turn"
        pairs = _SQL.rows(
            tables, "comparisons", reference=reference_run_id, candidate=candidate_run_id
        )
        return (
            basis,
            _load_side(tables, reference, basis),
            _load_side(tables, candidate, basis),
            pairs,
        )

    found = with_tables(warehouse, _TABLES, read, BROWSING)
    if found is None:
        return None
    basis, reference, candidate, comparisons = found
    agent = warehouse.config.agent(reference.run["agent"])
    trace_ids = {member["trace_id"] for member in (*reference.members, *candidate.members)}
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, trace_ids), traces)

    def side(stored: _StoredSide, column: str) -> ComparedSide:
        items = list(_entries(stored, traces, agent, only_requested=basis == "step"))
        return ComparedSide(
            run=stored.run,
            members=stored.members,
            findings=stored.findings,
            items=_with_counts(items, comparisons, column, agent, by_step=basis == "step"),
            recorded=_recorded_run(stored.run, traces),
        )

    return RunPair(
        basis=basis,
        agent=agent,
        reference=side(reference, "missed"),
        candidate=side(candidate, "extra"),
        comparisons=comparisons,
    )


def grouped(
    items: Sequence[ComparableEntry], basis: Basis
) -> dict[int | None, list[ComparableEntry]]:
    """Group entries by the step or turn in which the two sides were given the same input."""
    groups: dict[int | None, list[ComparableEntry]] = defaultdict(list)
    for item in items:
        key = {"step": item.entry.step, "turn": item.entry.turn, "case": None}[basis]
        groups[key].append(item)
    return groups


def instructions(prompt_view: PromptView) -> list[ComparableEntry]:
    """Return a prompt's system instructions as one entry, or no entry if it has none."""
    messages = [
        *prompt_view.system,
        *(message for message in prompt_view.messages if is_instruction(message)),
    ]
    text = truncate("\n\n".join(message.text for message in messages), _MAX_INSTRUCTIONS_LENGTH)
    return [ComparableEntry(DialogueEntry(kind="system", text=text))] if text else []


def history(messages: Sequence[Message], agent: AgentConfig) -> Iterator[ComparableEntry]:
    """Yield the entries of a prompt's messages, without its instructions."""
    for message in messages:
        for result in message.results:
            yield ComparableEntry(DialogueEntry(kind="result", text=truncate(result.content)))
        if message.text and not is_instruction(message):
            is_reply = message.role == "assistant"
            yield ComparableEntry(
                DialogueEntry(kind="reply" if is_reply else "user", text=truncate(message.text))
            )
        for request in message.requests:
            yield call_entry(request.name, request.arguments, agent)


def _load_side(tables: Connection, run: Row, basis: Basis) -> _StoredSide:
    names = {name: run[name] for name in ("agent", "case_id", "run_id")}
    members = _SQL.rows(tables, "members", **names, alone=basis != "case")
    run_ids = [member["run_id"] for member in members]
    revisions = [member.pop("revision") for member in members]
    within = {"oldest": min(revisions, default=0), "newest": max(revisions, default=0)}
    return _StoredSide(
        run,
        members,
        _SQL.rows(tables, "steps", **within, run_ids=run_ids),
        _SQL.rows(tables, "calls", **within, run_ids=run_ids, max_length=MAX_TEXT_LENGTH),
        _SQL.rows(tables, "findings", run_ids=run_ids),
    )


def _recorded_run(member: Row, traces: dict[str, Trace]) -> Run | None:
    trace, run_id = traces.get(member["trace_id"]), member["mirrored_run_id"] or member["run_id"]
    return next((run for run in trace.runs if run.run_id == run_id), None) if trace else None


def _transcript(member: Row, opening: Row, traces: dict[str, Trace]) -> RunTranscript:
    run = _recorded_run(member, traces)
    if run and member["mirrored_run_id"]:
        return RunTranscript.of_shadow(
            run, traces[run.trace_id], opening["version"], opening["definition"]
        )
    return RunTranscript.of_run(run) if run else RunTranscript()


def _entries(
    stored: _StoredSide, traces: dict[str, Trace], agent: AgentConfig, *, only_requested: bool
) -> Iterator[ComparableEntry]:
    """Yield all that one side said and did, in order.

    Step mode compares what a model asked for, so `only_requested` drops the code's own calls.
    """
    calls, steps = defaultdict(list), defaultdict(list)
    for call in stored.calls:
        calls[call["run_id"], call["step"]].append(call)
    for step in stored.steps:
        steps[step["run_id"]].append(step)
    for member in stored.members:
        run_id, transcript = member["run_id"], _transcript(member, stored.run, traces)
        first_turn = steps[run_id][0]["turn"] if steps[run_id] else None
        for step in [{"step": None, "turn": first_turn, "error": None}, *steps[run_id]]:
            number = step["step"]
            texts = (
                DialogueEntry(kind="user", text=truncate(transcript.user.get(number))),
                DialogueEntry(kind="reply", text=truncate(transcript.replies.get(number))),
                DialogueEntry(kind="error", text=truncate(step["error"])),
            )
            items = [ComparableEntry(entry) for entry in texts if entry.text]
            requested = transcript.requested_tools.get(number) if only_requested else None
            items += [
                call_entry(call["tool"], call["arguments"], agent).changed(
                    text=truncate(call["result"]), failed=call["failed"], effect=call["effect"]
                )
                for call in calls[run_id, number]
                if requested is None or call["tool"] in requested
            ]
            for item in items:
                yield item.changed(run_id=run_id, step=number, turn=step["turn"])


def _with_counts(
    items: Sequence[ComparableEntry],
    comparisons: Sequence[Row],
    column: str,
    agent: AgentConfig,
    *,
    by_step: bool,
) -> list[ComparableEntry]:
    """Return the entries, with `counts` set on the calls in the comparisons' `column`.

    A differing call that is in no step, such as a sub-agent's, is put at the end.
    """
    differing = [
        call_entry(call["tool"], json.dumps(call["arguments"]), agent).changed(step=pair["step"])
        for pair in comparisons
        for call in json.loads(pair[column])
    ]
    unmatched = Counter((item.entry.step, item.call) for item in differing)

    def counted(item: ComparableEntry) -> ComparableEntry:
        key = item.entry.step if by_step else None, item.call
        if not unmatched[key] or (item.entry.failed and not by_step):
            return item
        unmatched[key] -= 1
        return item.changed(counts=True)

    # Among equal calls, the last is taken to be the one too many.
    marked = [counted(item) for item in reversed(items)][::-1]
    turn = items[-1].entry.turn if items else None
    rest = (counted(item.changed(turn=turn)) for item in differing)
    return marked + [item for item in rest if item.entry.counts]
