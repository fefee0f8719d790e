"""Judge runs in the light of their conversation and the configuration."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shadowloop.assembly.pauses import join_resumed
from shadowloop.records.config import Agent, Config
from shadowloop.records.runs import Finding, Run, Step, ToolCall
from shadowloop.rules.assertions.dialogue import Checked, Dialogue
from shadowloop.rules.breakers import Memory, find_trips


@dataclass(frozen=True, slots=True)
class Setting:
    """All that a run takes from the other runs of its conversation.

    `calls` take the place of the run's own, where one was paused or resumed. `checked` is left out
    of the `repr`, by which a change is noticed.
    """

    case: str | None
    earlier_turns: int
    findings: tuple[Finding, ...]
    calls: tuple[ToolCall, ...] | None
    earlier_events: int
    checked: Checked = field(repr=False)


def settle(runs: Sequence[Run], config: Config) -> dict[str, Setting]:
    """`runs` must hold every run of each conversation that it touches."""
    threads: dict[object, list[Run]] = defaultdict(list)
    joined = join_resumed(runs)
    for run in runs:
        if run.run_id in joined:
            run = replace(run, calls=joined[run.run_id])
        # A sub-agent starts afresh each time that it is called.
        continues = run.conversation_id is not None and run.parent_run_id is None
        threads[(run.agent, run.version, run.conversation_id) if continues else run.run_id].append(
            run
        )
    settings: dict[str, Setting] = {}
    for thread in threads.values():
        thread.sort(key=lambda run: (run.started_ns or 0, run.run_id))
        settings.update(_settle_thread(thread, config.agent(thread[0].agent), joined))
    return settings


def _settle_thread(
    thread: list[Run], agent: Agent, joined: Mapping[str, tuple[ToolCall, ...]]
) -> Iterable[tuple[str, Setting]]:
    case = next((run.case for run in thread if run.case), None)
    memory, dialogue = Memory(), Dialogue(agent)
    turn, opening, trial = None, None, None
    for run in thread:
        if None not in (trial, run.trial) and trial != run.trial:
            memory, dialogue, turn = Memory(), Dialogue(agent), None
        trial = trial if run.trial is None else run.trial
        case = run.case or case
        findings, memory = find_trips(run, run.limits or agent.breaker, memory)
        counts = [step.turn for step in run.steps if step.turn is not None]
        earlier_turns = 0
        if counts and turn is not None and counts[0] <= turn:
            # The history was trimmed, or this run answers the same message as the last one did.
            earlier_turns = turn + (run.opening != opening) - counts[0]
        if counts:
            turn, opening = max(counts) + earlier_turns, run.opening
        checked = dialogue.check(run)
        findings += checked.findings
        calls = joined.get(run.run_id)
        yield run.run_id, Setting(case, earlier_turns, findings, calls, checked.start, checked)


def judge(run: Run, setting: Setting) -> Run:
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
