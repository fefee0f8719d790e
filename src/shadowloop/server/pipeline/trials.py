"""Trials: which runs of a case form one attempt at it, and each trial's summary row."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import orjson

from shadowloop.records.base import derive_id
from shadowloop.rules.comparison.calls import Call
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.normalize.steps import known_total
from shadowloop.server.pipeline.pairs import PathCall
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.run_summaries import RunSummary


class _GroupedRun(Protocol):
    """The fields by which runs are grouped into attempts. `RunSummary` describes them."""

    @property
    def run_id(self) -> str: ...
    @property
    def version(self) -> str | None: ...
    @property
    def trial(self) -> int | None: ...
    @property
    def conversation_key(self) -> str: ...
    @property
    def time_ns(self) -> int: ...
    @property
    def starts_afresh(self) -> bool: ...


R = TypeVar("R", bound=_GroupedRun)


@dataclass(frozen=True)
class Trial:
    """One version's attempt at a case. It goes by the id of its first run."""

    runs: Sequence[RunSummary]

    @property
    def first(self) -> RunSummary:
        return self.runs[0]

    @property
    def writes(self) -> list[Call]:
        """Its writes. A shadow starts each turn afresh, so a write repeated in two turns is one."""
        by_turn: dict[object, Counter[Call]] = defaultdict(Counter)
        for run in self.runs:
            for turn, call in run.writes:
                by_turn[(run.run_id, turn) if run.shadow else None][call] += 1
        highest: Counter[Call] = Counter()
        for calls in by_turn.values():
            highest |= calls
        return list(highest.elements())

    @property
    def path(self) -> list[PathCall]:
        """Its calls in order, with their steps counted through the whole trial."""
        calls, earlier_steps = [], 0
        for run in self.runs:
            calls += [call._replace(step=call.step + earlier_steps) for call in run.path]
            earlier_steps += run.steps
        return calls

    @cached_property
    def decision(self) -> Decision:
        """All that was done and said in it."""
        if not (self.is_complete or self.first.shadow):
            return Decision(is_unjudged=True)
        parts = [run.decision for run in self.runs]
        has_words = any(part.replies is not None for part in parts)
        has_reads = any(part.reads is not None for part in parts)
        reads = {call for part in parts for call in part.reads or ()}
        replies = [reply for part in parts for reply in part.replies or ()]
        return Decision(
            writes=tuple(sorted(self.writes)),
            handoffs=tuple(sorted({call for part in parts for call in part.handoffs})),
            reads=tuple(sorted(reads)) if has_reads else None,
            replies=tuple(replies) if has_words else None,
            refused=any(part.refused for part in parts),
            was_cut=any(part.was_cut for part in parts),
            failed=self.has_failed,
            lacks_content=any(part.lacks_content for part in parts),
        )

    @property
    def has_failed(self) -> bool:
        """Whether it failed. A conversation can recover from a failed turn, and a shadow cannot."""
        return not all(run.answered for run in (self.runs if self.first.shadow else self.runs[-1:]))

    def broke_any(self, rules: Collection[str]) -> bool:
        return any(rule in rules for run in self.runs for rule in run.findings)

    @property
    def began_ns(self) -> int:
        return min(run.began_ns for run in self.runs)

    @property
    def model_s(self) -> float | None:
        return known_total([run.model_s for run in self.runs if run.steps])

    @property
    def turns(self) -> int | None:
        return max((run.turns for run in self.runs if run.turns is not None), default=None)

    @property
    def number(self) -> int | None:
        """The `trial` that the user gave it, on any of its runs."""
        return min((run.trial for run in self.runs if run.trial is not None), default=None)

    @property
    def success(self) -> bool | None:
        """The last outcome that any of its runs was given."""
        return next((run.success for run in reversed(self.runs) if run.success is not None), None)

    @property
    def cost_usd(self) -> float | None:
        return known_total([run.cost_usd for run in self.runs if run.steps or run.cost_usd])

    @property
    def labels(self) -> dict[str, str]:
        return {name: value for run in self.runs for name, value in run.labels.items()}

    @property
    def is_complete(self) -> bool:
        return all(run.complete for run in self.runs)


def case_key(agent: str, case: str) -> str:
    """Return the key of a case in the index."""
    return derive_id(agent, case)


def group_trials(case_runs: Iterable[RunSummary]) -> list[Trial]:
    """Return the trials of one case: the numbered ones first, and then the others by time."""
    return sorted(map(Trial, group_attempts(case_runs)), key=_rank)


def group_attempts(case_runs: Iterable[R]) -> list[list[R]]:
    """Return the runs of each trial, in order.

    The runs of one conversation are one trial, unless another trial number or a version that
    starts afresh begins a new one. A version that takes over in mid-conversation continues it.
    """
    conversations: dict[str, list[list[R]]] = defaultdict(list)
    numbers: dict[str, int] = {}  # by the id of a trial's first run
    for run in sorted(case_runs, key=lambda run: (run.time_ns, run.run_id)):
        attempts = conversations[run.conversation_key]
        fitting = [
            runs
            for runs in attempts
            if run.trial is None or numbers.get(runs[0].run_id, run.trial) == run.trial
        ]
        same_version = [
            runs for runs in fitting if run.version in (runs[0].version, runs[-1].version)
        ]
        if same_version or (fitting and not run.starts_afresh):
            runs = (same_version or fitting)[-1]
        else:
            attempts.append(runs := [])
        runs.append(run)
        if run.trial is not None:
            numbers[runs[0].run_id] = run.trial
    return [runs for conversation in conversations.values() for runs in conversation]


def add_trial_rows(rows: Rows, trial: Trial) -> None:
    """Add a trial's rows of `trial_runs` and `conversations`."""
    first, runs = trial.first, trial.runs
    for position, run in enumerate(runs, start=1):
        rows.add(
            "trial_runs",
            trial_id=first.run_id,
            run_id=run.run_id,
            position=position,
            context_key=_context_key(trial, run),
        )
    rows.add(
        "conversations",
        trial_id=first.run_id,
        conversation_key=first.conversation_key,
        agent=first.agent,
        version=first.version,
        source=first.source,
        case_id=first.case,
        trial=trial.number,
        began_at=trial.began_ns // 1000,
        active_at=max(run.active_ns for run in runs) // 1000,
        has_times=first.has_times,
        can_continue=first.can_continue,
        complete=trial.is_complete,
        status=runs[-1].status,
        success=trial.success,
        runs=len(runs),
        steps=sum(run.steps for run in runs),
        tool_calls=sum(len(run.path) for run in runs),
        cost_usd=trial.cost_usd,
        labels=orjson.dumps(trial.labels).decode(),
        write_tools=sorted({write.call.tool for run in runs for write in run.writes}),
        unmatched_columns=first.unmatched_columns,
    )


def _rank(trial: Trial) -> tuple[float, int, str]:
    number = trial.number
    return math.inf if number is None else number, trial.first.time_ns, trial.first.run_id


def _context_key(trial: Trial, run: RunSummary) -> str:
    """Return a key that is shared by the runs over which one model context grows.

    It differs from the trial in two ways. A sub-agent's context starts afresh with each call, and
    a conversation's context goes on when it turns to another case.
    """
    if run.is_sub_agent:
        return run.run_id
    return derive_id(run.agent, run.conversation_key, repr((trial.first.version, trial.number)))
