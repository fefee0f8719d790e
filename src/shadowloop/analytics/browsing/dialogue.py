"""What was said in a run. The tables hold no message text, so it is read from the facts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shadowloop.analytics.browsing.summaries import RunSummary
from shadowloop.assembly.assembler import places_of
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.replay_log import ReplayLog
from shadowloop.assembly.shadows import ByStep, by_candidate
from shadowloop.assembly.traces import Trace, load_traces
from shadowloop.records.messages import Image, Message, Opaque, Reasoning, Text
from shadowloop.records.runs import Run


@dataclass(frozen=True)
class Dialogue:
    """By step: what the user had just said, and the model's reasoning and reply."""

    instructions: str = ""
    user: dict[int, str] = field(default_factory=dict)
    reasoning: dict[int, str] = field(default_factory=dict)
    replies: dict[int, str] = field(default_factory=dict)


def read_dialogue(derived: Derived, summary: RunSummary) -> Dialogue:
    traces: dict[str, Trace] = {}
    load_traces(derived, places_of(derived, [summary.trace_id]), traces, keep_prompts=True)
    trace = traces.get(summary.trace_id, Trace(summary.trace_id))
    if trace.replay_log:
        return _replayed(trace.replay_log)
    recorded_id = summary.mirrored_run_id or summary.run_id
    run = next((run for run in trace.runs if run.run_id == recorded_id), None)
    if run is None:
        return Dialogue()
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


def _recorded(run: Run) -> Dialogue:
    prompts = [(step, step.prompt.messages) for step in run.steps if step.prompt]
    opening = prompts[0][1] if prompts else ()
    system = (each.text for each in opening if each.role in ("system", "developer"))
    dialogue = Dialogue("\n\n".join(system))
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


def _step_shadow(run: Run, outcomes: ByStep) -> Dialogue:
    replies = {
        step.number: outcomes[step.step_id].text for step in run.steps if step.step_id in outcomes
    }
    return Dialogue(user=_recorded(run).user, replies=replies)


def _run_shadow(run: Run, outcomes: ByStep) -> Dialogue:
    """Its steps are numbered on through the turns that were judged."""
    heard, dialogue = _recorded(run).user, Dialogue()
    for start in run.steps:
        outcome = outcomes.get(start.step_id)
        if outcome and outcome.is_judged and outcome.play and outcome.step_id == start.step_id:
            first = len(dialogue.replies) + 1
            dialogue.user[first] = heard.get(start.number, "")
            dialogue.replies.update(enumerate((step.text for step in outcome.play.steps), first))
    return dialogue


def _replayed(log: ReplayLog) -> Dialogue:
    dialogue = Dialogue((log.plan.case.instructions if log.plan else None) or "")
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
