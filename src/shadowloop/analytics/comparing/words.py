"""What was said in a run. The tables do not hold it, so it is read from the facts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shadowloop.analytics.comparing.entries import Entry, Move, call_move, cut
from shadowloop.assembly.shadows import by_candidate
from shadowloop.assembly.traces import Trace
from shadowloop.records.config import Agent
from shadowloop.records.messages import Message, Shown
from shadowloop.records.runs import Run

_LONGEST_INSTRUCTIONS = 40_000


@dataclass(frozen=True)
class Words:
    """By step: the user's new message, the agent's text, and the tools that its model asked for."""

    heard: Mapping[int, str]
    said: Mapping[int, str]
    asked: Mapping[int, set[str]]


def recorded_words(run: Run) -> Words:
    heard, last = {}, None
    for step in run.steps:
        if step.shown and not step.in_tool and (newest := _newest_question(step.shown)):
            if newest != last:
                heard[step.number] = newest[1]
            last = newest
    decisions = {step.number: step.decision for step in run.steps if step.decision}
    return Words(
        heard,
        {number: decision.text for number, decision in decisions.items()},
        {
            number: {each.name for each in decision.requests}
            for number, decision in decisions.items()
        },
    )


def shadow_words(mirrored: Run, trace: Trace, candidate: str, definition: str) -> Words:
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
    return Words(heard, said, {})


def instructions(shown: Shown) -> list[Move]:
    messages = [*shown.system, *(each for each in shown.messages if _instructs(each))]
    text = cut("\n\n".join(each.text for each in messages), _LONGEST_INSTRUCTIONS)
    return [Move(Entry(kind="system", text=text))] if text else []


def history(messages: Sequence[Message], agent: Agent) -> Iterator[Move]:
    """A prompt's messages, less its instructions."""
    for message in messages:
        for result in message.results:
            yield Move(Entry(kind="result", text=cut(result.content)))
        if message.text and not _instructs(message):
            is_reply = message.role == "assistant"
            yield Move(Entry(kind="reply" if is_reply else "user", text=cut(message.text)))
        for request in message.requests:
            yield call_move(request.name, request.arguments, agent)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")


def _newest_question(shown: Shown) -> tuple[int, str] | None:
    places = (place for place in reversed(range(shown.length)) if shown.history[place].opens_turn)
    place = next(places, None)
    return None if place is None else (place, shown.history[place].text)
