"""The conversation that a candidate is given before each turn of a trial."""

from collections.abc import Iterator, Sequence

from shadowloop.records.messages import Message, Text, ToolRequest, ToolResult
from shadowloop.records.replays import Cue, ReplayedTurn
from shadowloop.records.suites import Case, CaseCall, CaseStep, CaseTurn


def turns_before(case: Case, played: Sequence[ReplayedTurn], cue: Cue) -> list[CaseTurn]:
    """Before an anchor the agent's side is the recorded one, and the user's as it was cued."""
    if cue.anchor is not None:
        cued = {turn.cue.anchor: turn.cue.message for turn in played}
        return [
            turn.model_copy(update={"user": cued[place]}) if place in cued else turn
            for place, turn in enumerate(case.turns[: cue.anchor])
        ]
    return [*map(as_case_turn, played)]


def history_before(case: Case, played: Sequence[ReplayedTurn], cue: Cue) -> list[Message]:
    history = [Message("assistant", (Text(case.greeting),))] if case.greeting else []
    for turn in turns_before(case, played, cue):
        history.append(Message("user", (Text(turn.user),)))
        for step in turn.steps:
            history += _messages(step, len(history))
    return history


def as_case_turn(turn: ReplayedTurn) -> CaseTurn:
    """The candidate's own turn. What its entry returned is what the user was told."""
    steps = [
        CaseStep(
            says=step.text,
            calls=tuple(
                CaseCall(
                    tool=call.tool,
                    arguments=call.arguments or "{}",
                    result=call.result,
                    failed=call.failed,
                )
                for call in turn.play.calls
                if call.step == number and call.origin == "model" and call.answer != "none"
            ),
        )
        for number, step in enumerate(turn.play.steps, start=1)
    ]
    if turn.reply and steps and not steps[-1].calls:
        steps.pop()
    said = [CaseStep(says=turn.reply)] if turn.reply else []
    return CaseTurn(user=turn.cue.message, steps=(*steps, *said))


def _messages(step: CaseStep, place: int) -> Iterator[Message]:
    calls = {
        f"call_{place}_{index}": call for index, call in enumerate(step.calls) if call.by_model
    }
    requests = [ToolRequest(key, call.tool, call.arguments_text) for key, call in calls.items()]
    if step.says or requests:
        yield Message("assistant", (*([Text(step.says)] if step.says else []), *requests))
    for key, call in calls.items():
        yield Message("tool", (ToolResult(key, call.result or "", call.failed),))
