"""One run, step by step with what was said, cut to a size that a page can hold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from shadowloop.records.messages import Image, Message, Opaque, Reasoning, Text
from shadowloop.records.runs import Effect, Run
from shadowloop.server.analytics.browsing.runs import FindingRow, RunRow
from shadowloop.server.analytics.browsing.trials import UnmetCriterion
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.shadows import ByStep, by_candidate
from shadowloop.server.pipeline.traces import ReplayLog, Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse


@dataclass(frozen=True)
class RunMessages:
    """By step: what the user had just said, and the model's reasoning and reply."""

    instructions: str = ""
    user: dict[int, str] = field(default_factory=dict)
    reasoning: dict[int, str] = field(default_factory=dict)
    replies: dict[int, str] = field(default_factory=dict)


def read_dialogue(warehouse: Warehouse, summary: RunRow) -> RunMessages:
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, [summary.trace_id]), traces, keep_prompts=True)
    trace = traces.get(summary.trace_id, Trace(summary.trace_id))
    if trace.replay_log:
        return _replayed(trace.replay_log)
    recorded_id = summary.mirrored_run_id or summary.run_id
    run = next((run for run in trace.runs if run.run_id == recorded_id), None)
    if run is None:
        return RunMessages()
    if summary.mirrored_run_id is None:
        return _recorded(run)
    own = [
        outcome
        for outcome in trace.outcomes
        if (outcome.run_id, outcome.candidate, outcome.definition)
        == (run.run_id, summary.version, summary.definition)
    ]
    outcomes = next(by_candidate(run, own), {})
    return _step_shadow(run, outcomes) if summary.mode == "step" else _run_shadow(run, outcomes)


def _recorded(run: Run) -> RunMessages:
    prompts = [(step, step.prompt.messages) for step in run.steps if step.prompt]
    opening = prompts[0][1] if prompts else ()
    system = (each.text for each in opening if each.role in ("system", "developer"))
    dialogue = RunMessages("\n\n".join(system))
    last_heard = None
    for step, messages in prompts:
        said = _newly_said(messages)
        if last_heard is None and not said:  # as in a run that resumes after an approval
            said = next((_words(each) for each in reversed(messages) if each.opens_turn), "")
        # An agent that builds each prompt afresh ends them all with the same question.
        if said and (step.turn, said) != last_heard:
            dialogue.user[step.number] = said
            last_heard = step.turn, said
    for step in run.steps:
        if step.decision:
            thoughts = (part.content for part in step.decision.parts if isinstance(part, Reasoning))
            dialogue.reasoning[step.number] = "\n".join(thoughts)
            dialogue.replies[step.number] = _words(step.decision)
    return dialogue


def _step_shadow(run: Run, outcomes: ByStep) -> RunMessages:
    replies = {
        step.number: outcomes[step.step_id].text for step in run.steps if step.step_id in outcomes
    }
    return RunMessages(user=_recorded(run).user, replies=replies)


def _run_shadow(run: Run, outcomes: ByStep) -> RunMessages:
    """Its steps are numbered on through the turns that were judged."""
    heard, dialogue = _recorded(run).user, RunMessages()
    for start in run.steps:
        outcome = outcomes.get(start.step_id)
        if outcome and outcome.is_judged and outcome.play and outcome.step_id == start.step_id:
            first = len(dialogue.replies) + 1
            dialogue.user[first] = heard.get(start.number, "")
            dialogue.replies.update(enumerate((step.text for step in outcome.play.steps), first))
    return dialogue


def _replayed(log: ReplayLog) -> RunMessages:
    dialogue = RunMessages((log.plan.case.instructions if log.plan else None) or "")
    for turn in log.turns:
        first, texts = len(dialogue.replies) + 1, [step.text for step in turn.play.steps]
        if texts and turn.reply:
            texts[-1] = turn.reply
        dialogue.user[first] = turn.cue.message
        dialogue.replies.update(enumerate(texts, first))
    return dialogue


def _newly_said(messages: Sequence[Message]) -> str:
    """The user's messages since the model last spoke."""
    said = []
    for message in reversed(messages):
        if message.role == "assistant":
            break
        if message.opens_turn:
            said.append(_words(message))
    return "\n\n".join(reversed(said))


def _words(message: Message) -> str:
    pieces = []
    for part in message.parts:
        match part:
            case Text():
                pieces.append(part.content)
            case Image():
                pieces.append(" [image] ")
            case Opaque():
                pieces.append(f" [{part.type}] ")
    return "".join(pieces).strip()


_SQL = Queries("shadowloop.server.analytics.browsing")
MAX_STEPS = 1000
_MAX_CALLS = 2000  # shared among the steps that are shown
_CHARACTERS = 500_000  # shared among their texts
_LONGEST_TEXT = 4000  # unless one step is shown alone
_TABLES = ("runs", "findings", "steps", "tool_calls", "comparisons", "replay_trials")
_RELATING = ("run_id", "parent_run_id", "mirrored_run_id", "conversation_id", "seen_at")


@dataclass(frozen=True)
class TextExcerpt:
    """The start of a text of `length` characters."""

    text: str
    length: int


@dataclass(frozen=True)
class TimelineCall:
    position: int
    tool: str
    arguments: TextExcerpt | None
    result: TextExcerpt | None
    failed: bool | None
    executed: bool | None
    effect: Effect | None
    answer: str | None
    fault: str | None
    duration_s: float | None


@dataclass(frozen=True)
class TimelineStep:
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
    user: TextExcerpt | None
    reasoning: TextExcerpt | None
    reply: TextExcerpt | None
    calls: list[TimelineCall]
    calls_left_out: int
    findings: list[FindingRow]


@dataclass(frozen=True)
class RelatedRuns:
    """Where the two were compared, `is_reference` says which side this one was."""

    relation: Literal["parent", "sub-agent", "mirrored", "shadow", "compared", "conversation"]
    run: RunRow
    is_reference: bool | None
    diverged: bool | None


@dataclass(frozen=True)
class Timeline:
    """`context` is each step and its tokens. It and `findings` are of the whole run.

    `opening_calls` came before the first step. `next_step` is the first that did not fit.
    `unmet` are the criteria that a replay's trial failed.
    """

    run: RunRow
    instructions: TextExcerpt | None
    opening_calls: list[TimelineCall]
    opening_calls_left_out: int
    steps: list[TimelineStep]
    next_step: int | None
    longest_step_s: float | None
    context: list[tuple[int, int]]
    findings: list[FindingRow]
    related: list[RelatedRuns]
    unmet: list[UnmetCriterion]


def read_timeline(
    warehouse: Warehouse, run_id: str, first: int = 1, count: int = MAX_STEPS
) -> Timeline | None:
    """At most `count` steps from the one numbered `first`. None where there is no such run."""

    def read(connection: Connection) -> Timeline | None:
        _SQL.execute(connection, "views")
        found = _SQL.rows(connection, "run", run_id=run_id)
        return _timeline(connection, warehouse, found[0], first, count) if found else None

    return with_tables(warehouse, _TABLES, read, BROWSING)


def _timeline(
    connection: Connection, warehouse: Warehouse, row: Row, first: int, count: int
) -> Timeline:
    run = RunRow.of(row)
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
        most=max(_MAX_CALLS // (len(shown) + 1), 4),
    )
    findings = [
        FindingRow.of(each) for each in _SQL.rows(connection, "run_findings", run_id=run.run_id)
    ]
    related = _SQL.rows(connection, "related", **{name: row[name] for name in _RELATING})
    dialogue = read_dialogue(warehouse, run)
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
        unmet=[
            UnmetCriterion(**each) for each in _SQL.rows(connection, "run_unmet", run_id=run.run_id)
        ],
        related=[
            RelatedRuns(each["relation"], RunRow.of(each), each["is_reference"], each["diverged"])
            for each in related
        ],
    )


class _Cutter:
    """Makes the records, with no text longer than `longest`."""

    def __init__(self, longest: int, dialogue: RunMessages, calls: list[Row]) -> None:
        self._longest, self._dialogue = longest, dialogue
        self._calls: dict[int | None, list[Row]] = defaultdict(list)
        for call in calls:
            self._calls[call["step"]].append(call)

    def excerpt(self, text: str | None) -> TextExcerpt | None:
        return None if text is None else TextExcerpt(text[: self._longest], len(text))

    def moment(self, row: Row, findings: list[FindingRow]) -> TimelineStep:
        step = row["step"]
        return TimelineStep(
            **row,
            user=self.excerpt(self._dialogue.user.get(step) or None),
            reasoning=self.excerpt(self._dialogue.reasoning.get(step) or None),
            reply=self.excerpt(self._dialogue.replies.get(step) or None),
            calls=self.calls(step),
            calls_left_out=self.calls_left_out(step),
            findings=[found for found in findings if found.step == step],
        )

    def calls(self, step: int | None) -> list[TimelineCall]:
        return [
            TimelineCall(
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
