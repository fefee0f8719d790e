"""Applying breakers and assertions to runs, with what came earlier in their conversation."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shadowloop.records.runs import Finding, Run, Step, ToolCall
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.server.checks.runner import CheckedConversation, CheckedRun
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.normalize.live_runs import join_resumed

ResumedCalls = Mapping[str, tuple[ToolCall, ...]]


@dataclass(frozen=True, slots=True)
class RunContext:
    """All that a run takes from the other runs of its conversation."""

    case: str | None
    earlier_turns: int
    findings: tuple[Finding, ...]
    calls: tuple[ToolCall, ...] | None
    """Replaces the run's own calls, where one was paused or resumed."""
    earlier_events: int
    checked: CheckedRun = field(repr=False)
    """The result of the assertions. It is left out of the `repr`, by which a change is noticed."""


class ConversationState:
    """One version's runs in one conversation, evaluated one after another."""

    def __init__(self, agent: AgentConfig, first_case: str | None) -> None:
        self.evaluated: list[tuple[Run, RunContext]] = []
        self._agent = agent
        self._first_case = self._case = first_case
        self._breakers, self._assertions = BreakerState(), CheckedConversation(agent)
        self._turn: int | None = None
        self._opening: int | None = None
        self._trial: int | None = None

    def is_prefix_of(self, runs: Sequence[Run], first_case: str | None) -> bool:
        """Return whether `runs` begin with those evaluated so far.

        A trace that gains a span builds its runs again, so the same object is the same run.
        """
        is_start = all(known is run for (known, _), run in zip(self.evaluated, runs, strict=False))
        return is_start and len(self.evaluated) <= len(runs) and first_case == self._first_case

    def fork(self) -> "ConversationState":
        """Return a copy, to evaluate a run that may still change."""
        forked = copy.copy(self)
        forked.evaluated, forked._assertions = [*self.evaluated], self._assertions.fork()
        return forked

    def add(self, run: Run, resumed: ResumedCalls) -> None:
        """Evaluate the next run. A new trial number starts the rules afresh."""
        if None not in (self._trial, run.trial) and self._trial != run.trial:
            self._breakers, self._assertions, self._turn = (
                BreakerState(),
                CheckedConversation(self._agent),
                None,
            )
        self._trial = self._trial if run.trial is None else run.trial
        self._case = run.case or self._case
        trips, self._breakers = find_trips(run, run.limits or self._agent.breaker, self._breakers)
        earlier_turns = self._count_turns(run)
        checked = self._assertions.check(run)
        findings, calls = trips + checked.findings, resumed.get(run.run_id)
        context = RunContext(self._case, earlier_turns, findings, calls, checked.start, checked)
        self.evaluated.append((run, context))

    def _count_turns(self, run: Run) -> int:
        """Return the number of turns before this run that its history does not show."""
        counts = [step.turn for step in run.steps if step.turn is not None]
        if not counts:
            return 0
        earlier_turns = 0
        if self._turn is not None and counts[0] <= self._turn:
            # The history was trimmed, or this run answers the same message as the last one did.
            earlier_turns = self._turn + (run.opening != self._opening) - counts[0]
        self._turn, self._opening = max(counts) + earlier_turns, run.opening
        return earlier_turns


def evaluate_conversation(
    runs: Sequence[Run],
    config: Config,
    cached: Mapping[str, dict[str, ConversationState]] | None = None,
) -> dict[str, RunContext]:
    """Apply the rules to these runs, and return the context of each by its id.

    Args:
        runs: Every run of each conversation that is to be evaluated.
        config: The agents' rules.
        cached: By trace id and then by run id, the states of the conversations that begin there. It
            is read and updated, so that a new turn costs only its own checks.
    """
    conversations: dict[object, list[Run]] = defaultdict(list)
    resumed = join_resumed(runs)
    for run in runs:
        if run.run_id in resumed:
            run = replace(run, calls=resumed[run.run_id])
        key = (run.agent, run.version, run.conversation_id) if _can_continue(run) else run.run_id
        conversations[key].append(run)
    contexts: dict[str, RunContext] = {}
    for turns in conversations.values():
        turns.sort(key=lambda run: (run.started_ns or 0, run.run_id))
        states = cached[turns[0].trace_id] if cached and _can_continue(turns[0]) else {}
        state = _advance(turns, config.agent(turns[0].agent), resumed, states)
        contexts.update((run.run_id, context) for run, context in state.evaluated)
    return contexts


def annotate_run(run: Run, context: RunContext) -> Run:
    """Return the run as the views show it: with its case, turns, effects and findings."""
    return replace(
        run,
        case=context.case,
        findings=context.findings,
        steps=tuple(_with_turns(run.steps, context.earlier_turns)),
        calls=context.checked.calls,
        input_length=context.checked.input_length,
    )


def _can_continue(run: Run) -> bool:
    """Return whether later runs can continue it. A sub-agent starts afresh with each call."""
    return run.conversation_id is not None and run.parent_run_id is None


def _advance(
    runs: Sequence[Run],
    agent: AgentConfig,
    resumed: ResumedCalls,
    cached: dict[str, ConversationState],
) -> ConversationState:
    first_case = next((run.case for run in runs if run.case), None)
    state = cached.get(runs[0].run_id)
    if state is None or not state.is_prefix_of(runs, first_case):
        state = cached[runs[0].run_id] = ConversationState(agent, first_case)
    for run in runs[len(state.evaluated) :]:
        if not run.complete and state is cached[runs[0].run_id]:
            state = state.fork()
        state.add(run, resumed)
    return state


def _with_turns(steps: Iterable[Step], earlier_turns: int) -> Iterable[Step]:
    """Yield the steps with their turns, which never decrease even if the history is summarised."""
    turn = 0
    for step in steps:
        if step.turn is not None:
            turn = max(turn, step.turn + earlier_turns)
        yield step if step.turn in (None, turn) else replace(step, turn=turn)
