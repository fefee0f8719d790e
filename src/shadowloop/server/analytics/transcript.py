"""What was said in a run, step by step.

The tables keep no messages, so a transcript is read from the run's trace. The run page and the
side-by-side comparison each format it in their own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from shadowloop.records.messages import Image, Message, Opaque, Reasoning, Text
from shadowloop.records.runs import Run
from shadowloop.server.pipeline.shadows import by_candidate
from shadowloop.server.pipeline.traces import ReplayLog, Trace


@dataclass(frozen=True)
class RunTranscript:
    """The texts of one run. The mappings are keyed by the number of the step."""

    instructions: str = ""
    user: dict[int, str] = field(default_factory=dict)
    """What the user said just before the step."""
    replies: dict[int, str] = field(default_factory=dict)
    reasoning: dict[int, str] = field(default_factory=dict)
    requested_tools: dict[int, set[str]] = field(default_factory=dict)
    """The tools that the model asked for. They are known only for a recorded run."""

    @classmethod
    def of_run(cls, run: Run, *, detailed: bool = False) -> Self:
        """Return the transcript of a recorded run.

        By default it has only plain text, and only the user's newest message before each step.
        With `detailed`, it has the instructions, all of the user's messages, and placeholders
        for parts such as images. That needs a trace that was loaded with `keep_prompts`.
        """
        if detailed:
            transcript = cls(_instructions(run), _all_user_messages(run))
        else:
            transcript = cls(user=_newest_user_messages(run))
        for step in run.steps:
            if decision := step.decision:
                thoughts = (part.content for part in decision.parts if isinstance(part, Reasoning))
                transcript.reasoning[step.number] = "\n".join(thoughts)
                transcript.replies[step.number] = (
                    _display_text(decision) if detailed else decision.text
                )
                transcript.requested_tools[step.number] = {call.name for call in decision.requests}
        return transcript

    @classmethod
    def of_shadow(
        cls,
        mirrored: Run,
        trace: Trace,
        candidate: str,
        definition: str | None,
        *,
        detailed: bool = False,
    ) -> Self:
        """Return the transcript of a candidate's shadow of the run `mirrored`.

        In step mode the steps keep the mirrored run's numbers. In run mode they are numbered
        from 1, through the turns that were judged. `detailed` is as in `of_run`.
        """
        key = mirrored.run_id, candidate, definition
        matching = [
            outcome
            for outcome in trace.outcomes
            if (outcome.run_id, outcome.candidate, outcome.definition) == key
        ]
        outcomes = next(by_candidate(mirrored, matching), {})
        user = (_all_user_messages if detailed else _newest_user_messages)(mirrored)
        transcript = cls()
        for step in mirrored.steps:
            outcome = outcomes.get(step.step_id)
            if outcome is None or not outcome.is_judged or outcome.step_id != step.step_id:
                continue
            message = user.get(step.number, "")
            if outcome.play:
                transcript._add_turn(
                    message, [played.text for played in outcome.play.steps], outcome.text
                )
            else:
                transcript.user[step.number] = message
                transcript.replies[step.number] = outcome.text
        return transcript

    @classmethod
    def of_replay(cls, log: ReplayLog) -> Self:
        """Return the transcript of one trial of a replay."""
        transcript = cls((log.plan.case.instructions if log.plan else None) or "")
        for turn in log.turns:
            transcript._add_turn(
                turn.cue.message, [step.text for step in turn.play.steps], turn.reply
            )
        return transcript

    def _add_turn(self, message: str, step_texts: list[str], reply: str | None) -> None:
        """Append a candidate's turn. The reply that it returned replaces its last step's text."""
        first_step = len(self.replies) + 1
        if step_texts and reply:
            step_texts[-1] = reply
        self.user[first_step] = message
        self.replies.update(enumerate(step_texts, first_step))


def is_instruction(message: Message) -> bool:
    """Return whether a message is part of the system prompt."""
    return message.role in ("system", "developer")


def _instructions(run: Run) -> str:
    opening = next((step.prompt.messages for step in run.steps if step.prompt), ())
    return "\n\n".join(message.text for message in opening if is_instruction(message))


def _newest_user_messages(run: Run) -> dict[int, str]:
    """Return the user's newest message at each step where it changed, from the shared history."""
    texts, previous = {}, None
    for step in run.steps:
        if not step.prompt_view or step.in_tool:
            continue
        history, length = step.prompt_view.history, step.prompt_view.length
        index = next((i for i in reversed(range(length)) if history[i].opens_turn), None)
        if index is not None and (index, history[index].text) != previous:
            texts[step.number] = history[index].text
            previous = index, history[index].text
    return texts


def _all_user_messages(run: Run) -> dict[int, str]:
    """Return all that the user said before each step, from the step's full prompt."""
    texts, previous = {}, None
    for step in run.steps:
        if not step.prompt:
            continue
        messages = step.prompt.messages
        text = _user_text_since_reply(messages)
        if previous is None and not text:
            # A run that resumes after an approval starts in the middle of a turn.
            earlier = (message for message in reversed(messages) if message.opens_turn)
            text = next(map(_display_text, earlier), "")
        # An agent that builds each prompt afresh ends them all with the same question.
        if text and (step.turn, text) != previous:
            texts[step.number] = text
            previous = step.turn, text
    return texts


def _user_text_since_reply(messages: Sequence[Message]) -> str:
    texts = []
    for message in reversed(messages):
        if message.role == "assistant":
            break
        if message.opens_turn:
            texts.append(_display_text(message))
    return "\n\n".join(reversed(texts))


def _display_text(message: Message) -> str:
    """Return a message's text, with a placeholder for each image or unknown part."""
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
