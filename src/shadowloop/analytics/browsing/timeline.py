"""One run, step by step, cut to a size that a page can hold."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from shadowloop.analytics.browsing.dialogue import Dialogue, read_dialogue
from shadowloop.analytics.browsing.summaries import Found, RunSummary
from shadowloop.analytics.browsing.trials import Unmet
from shadowloop.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.runs import Effect

_SQL = Queries("shadowloop.analytics.browsing")
MOST_STEPS = 1000
_MOST_CALLS = 2000  # shared among the steps that are shown
_CHARACTERS = 500_000  # shared among their texts
_LONGEST_TEXT = 4000  # unless one step is shown alone
_TABLES = ("runs", "findings", "steps", "tool_calls", "comparisons", "replay_trials")
_RELATING = ("run_id", "parent_run_id", "mirrored_run_id", "conversation_id", "seen_at")


@dataclass(frozen=True)
class Excerpt:
    """The start of a text of `length` characters."""

    text: str
    length: int


@dataclass(frozen=True)
class Call:
    position: int
    tool: str
    arguments: Excerpt | None
    result: Excerpt | None
    failed: bool | None
    executed: bool | None
    effect: Effect | None
    answer: str | None
    fault: str | None
    duration_s: float | None


@dataclass(frozen=True)
class Moment:
    """A step, after whatever the user said to bring it about."""

    step: int
    turn: int | None
    model: str | None
    node: str | None
    duration_s: float | None
    model_s: float | None
    context_tokens: int | None
    tokens_estimated: bool
    window_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    finish_reason: str | None
    error: str | None
    user: Excerpt | None
    reasoning: Excerpt | None
    reply: Excerpt | None
    calls: list[Call]
    calls_left_out: int
    findings: list[Found]


@dataclass(frozen=True)
class Related:
    """Where the two were compared, `is_reference` says which side this one was."""

    relation: Literal["parent", "sub-agent", "mirrored", "shadow", "compared", "conversation"]
    run: RunSummary
    is_reference: bool | None
    diverged: bool | None


@dataclass(frozen=True)
class Timeline:
    """`context` is each step and its tokens. It and `findings` are of the whole run.

    `opening_calls` came before the first step. `next_step` is the first that did not fit.
    `unmet` are the criteria that a replay's trial failed.
    """

    run: RunSummary
    instructions: Excerpt | None
    opening_calls: list[Call]
    opening_calls_left_out: int
    steps: list[Moment]
    next_step: int | None
    longest_step_s: float | None
    context: list[tuple[int, int]]
    findings: list[Found]
    related: list[Related]
    unmet: list[Unmet]


def read_timeline(
    derived: Derived, run_id: str, first: int = 1, count: int = MOST_STEPS
) -> Timeline | None:
    """At most `count` steps from the one numbered `first`. None where there is no such run."""

    def read(connection: Connection) -> Timeline | None:
        _SQL.execute(connection, "views")
        found = _SQL.rows(connection, "run", run_id=run_id)
        return _timeline(connection, derived, found[0], first, count) if found else None

    return with_tables(derived, _TABLES, read, BROWSING)


def _timeline(
    connection: Connection, derived: Derived, row: Row, first: int, count: int
) -> Timeline:
    run = RunSummary.of(row)
    steps = _SQL.rows(connection, "run_steps", revision=row["revision"], run_id=run.run_id)
    onward = [step for step in steps if step["step"] >= first]
    shown = onward[:count]
    calls = _SQL.rows(
        connection,
        "run_calls",
        revision=row["revision"],
        run_id=run.run_id,
        first=first,
        last=shown[-1]["step"] if shown else first,
        most=max(_MOST_CALLS // (len(shown) + 1), 4),
    )
    findings = [Found.of(each) for each in _SQL.rows(connection, "run_findings", run_id=run.run_id)]
    related = _SQL.rows(connection, "related", **{name: row[name] for name in _RELATING})
    dialogue = read_dialogue(derived, run)
    longest = _CHARACTERS // (3 * len(shown) + 2 * len(calls) + 1)
    cutter = _Cutter(longest if count == 1 else min(longest, _LONGEST_TEXT), dialogue, calls)
    return Timeline(
        run=run,
        instructions=cutter.excerpt(dialogue.instructions or None),
        opening_calls=cutter.calls(None),
        opening_calls_left_out=cutter.calls_left_out(None),
        steps=[cutter.moment(step, findings) for step in shown],
        next_step=onward[count]["step"] if len(onward) > count else None,
        longest_step_s=max(filter(None, (step["duration_s"] for step in steps)), default=None),
        context=[
            (step["step"], step["context_tokens"])
            for step in steps
            if step["context_tokens"] is not None
        ],
        findings=findings,
        unmet=[Unmet(**each) for each in _SQL.rows(connection, "run_unmet", run_id=run.run_id)],
        related=[
            Related(each["relation"], RunSummary.of(each), each["is_reference"], each["diverged"])
            for each in related
        ],
    )


class _Cutter:
    """Makes the records, with no text longer than `longest`."""

    def __init__(self, longest: int, dialogue: Dialogue, calls: list[Row]) -> None:
        self._longest, self._dialogue = longest, dialogue
        self._calls: dict[int | None, list[Row]] = defaultdict(list)
        for call in calls:
            self._calls[call["step"]].append(call)

    def excerpt(self, text: str | None) -> Excerpt | None:
        return None if text is None else Excerpt(text[: self._longest], len(text))

    def moment(self, row: Row, findings: list[Found]) -> Moment:
        step = row["step"]
        return Moment(
            **row,
            user=self.excerpt(self._dialogue.user.get(step) or None),
            reasoning=self.excerpt(self._dialogue.reasoning.get(step) or None),
            reply=self.excerpt(self._dialogue.replies.get(step) or None),
            calls=self.calls(step),
            calls_left_out=self.calls_left_out(step),
            findings=[found for found in findings if found.step == step],
        )

    def calls(self, step: int | None) -> list[Call]:
        return [
            Call(
                position=row["position"],
                tool=row["tool"],
                arguments=self.excerpt(row["arguments"]),
                result=self.excerpt(row["result"]),
                failed=row["failed"],
                executed=row["executed"],
                effect=row["effect"],
                answer=row["answer"],
                fault=row["fault"],
                duration_s=row["duration_s"],
            )
            for row in self._calls[step]
        ]

    def calls_left_out(self, step: int | None) -> int:
        shown = self._calls[step]
        return int(shown[0]["of_calls"]) - len(shown) if shown else 0
