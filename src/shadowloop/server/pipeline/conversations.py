"""Judge runs in the light of their conversation and the configuration."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shadowloop.records.runs import Finding, Run, Step, ToolCall
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.server.checks.runner import CheckedConversation, CheckedRun
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.normalize.live_runs import join_resumed


@dataclass(frozen=True, slots=True)
class RunContext:
    """All that a run takes from the other runs of its conversation.

    `calls` take the place of the run's own, where one was paused or resumed. `checked` is left out
    of the `repr`, by which a change is noticed.
    """

    case: str | None
    earlier_turns: int
    findings: tuple[Finding, ...]
    calls: tuple[ToolCall, ...] | None
    earlier_events: int
    checked: CheckedRun = field(repr=False)


Joined = Mapping[str, tuple[ToolCall, ...]]


class ConversationState:
    """One version's runs in one conversation, settled one after another."""

    def __init__(self, agent: AgentConfig, first_case: str | None) -> None:
        self.settled: list[tuple[Run, RunContext]] = []
        self._agent = agent
        self._first_case = self._case = first_case
        self._memory, self._dialogue = BreakerState(), CheckedConversation(agent)
        self._turn: int | None = None
        self._opening: int | None = None
        self._trial: int | None = None

    def leads_to(self, runs: Sequence[Run], first_case: str | None) -> bool:
        """A trace that gains a span makes its runs anew, so the same object is the same run."""
        is_start = all(own is run for (own, _), run in zip(self.settled, runs, strict=False))
        return is_start and len(self.settled) <= len(runs) and first_case == self._first_case

    def fork(self) -> "ConversationState":
        forked = copy.copy(self)
        forked.settled, forked._dialogue = [*self.settled], self._dialogue.fork()
        return forked

    def add(self, run: Run, joined: Joined) -> None:
        if None not in (self._trial, run.trial) and self._trial != run.trial:
            self._memory, self._dialogue, self._turn = (
                BreakerState(),
                CheckedConversation(self._agent),
                None,
            )
        self._trial = self._trial if run.trial is None else run.trial
        self._case = run.case or self._case
        trips, self._memory = find_trips(run, run.limits or self._agent.breaker, self._memory)
        earlier_turns = self._count_turns(run)
        checked = self._dialogue.check(run)
        findings, calls = trips + checked.findings, joined.get(run.run_id)
        setting = RunContext(self._case, earlier_turns, findings, calls, checked.start, checked)
        self.settled.append((run, setting))

    def _count_turns(self, run: Run) -> int:
        """Returns the turns before this run that its history does not show."""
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
    kept: Mapping[str, dict[str, ConversationState]] | None = None,
) -> dict[str, RunContext]:
    """`runs` must hold every run of each conversation that it touches.

    `kept` has a place, by trace id, for the threads that begin there, by run id. A thread that is
    found there goes on from its last complete run, so that a new turn costs only its own checks.
    """
    threads: dict[object, list[Run]] = defaultdict(list)
    joined = join_resumed(runs)
    for run in runs:
        if run.run_id in joined:
            run = replace(run, calls=joined[run.run_id])
        key = (run.agent, run.version, run.conversation_id) if _may_go_on(run) else run.run_id
        threads[key].append(run)
    settings: dict[str, RunContext] = {}
    for own in threads.values():
        own.sort(key=lambda run: (run.started_ns or 0, run.run_id))
        place = kept[own[0].trace_id] if kept and _may_go_on(own[0]) else {}
        thread = _settle_thread(own, config.agent(own[0].agent), joined, place)
        settings.update((run.run_id, setting) for run, setting in thread.settled)
    return settings


def _may_go_on(run: Run) -> bool:
    """A sub-agent starts afresh each time that it is called."""
    return run.conversation_id is not None and run.parent_run_id is None


def _settle_thread(
    runs: Sequence[Run], agent: AgentConfig, joined: Joined, kept: dict[str, ConversationState]
) -> ConversationState:
    first_case = next((run.case for run in runs if run.case), None)
    thread = kept.get(runs[0].run_id)
    if thread is None or not thread.leads_to(runs, first_case):
        thread = kept[runs[0].run_id] = ConversationState(agent, first_case)
    for run in runs[len(thread.settled) :]:
        if not run.complete and thread is kept[runs[0].run_id]:
            thread = thread.fork()
        thread.add(run, joined)
    return thread


def annotate_run(run: Run, setting: RunContext) -> Run:
    """The run as the views show it: with its case, turns, effects, failures and findings."""
    return replace(
        run,
        case=setting.case,
        findings=setting.findings,
        steps=tuple(_with_turns(run.steps, setting.earlier_turns)),
        calls=setting.checked.calls,
        input_length=setting.checked.input_length,
    )


def _with_turns(steps: Iterable[Step], earlier_turns: int) -> Iterable[Step]:
    """A history that is summarised in mid-run does not take the conversation back."""
    turn = 0
    for step in steps:
        if step.turn is not None:
            turn = max(turn, step.turn + earlier_turns)
        yield step if step.turn in (None, turn) else replace(step, turn=turn)
