"""The condition `long`: the task, then small talk, with probes for details that were told early."""

from collections.abc import Iterable, Sequence
from functools import partial
from random import Random
from typing import get_args

from shadowloop.records.errors import InputError
from shadowloop.records.ids import derive_id
from shadowloop.records.replays import Condition, Cue, Ending, Plan, ReplayedTurn
from shadowloop.records.suites import Case, Split
from shadowloop.replay.scenarios import Scenario, Setup
from shadowloop.replay.stress.limits import stretched
from shadowloop.replay.stress.small_talk import Detail, decoys_in, draw_details, draw_remark

_TELLING_TURNS = 3  # more than one, or to keep the first message would be enough


def long_sessions(setup: Setup) -> Iterable[Scenario]:
    settings = setup.agent.replay.stress
    cases = [case for case in setup.suite.cases if not _hands_off(case)]
    if not cases:
        raise InputError(
            f'the condition "long" needs a case with no handoff, and {setup.suite.name} has none'
        )
    cases.sort(key=lambda case: derive_id(str(setup.seed), case.id))
    # From each split apart, so that the holdout takes no session from the main cases.
    splits = ([case for case in cases if case.split == split] for split in get_args(Split))
    drawn = [case for own in splits for case in own[: settings.long_cases]]
    for length in sorted(set(settings.lengths)):
        definition = f"{settings.probes} probes"
        condition = Condition(
            kind="long", name=f"long {length}", level=length, definition=definition
        )
        chosen = [stretched(case, length) for case in drawn]
        script = partial(_next_cue, length, settings.probes)
        yield Scenario(condition, chosen, setup.stress_trials, script)


def _hands_off(case: Case) -> bool:
    return any(call.effect == "handoff" for call in case.calls)


async def _next_cue(
    length: int, probes: int, plan: Plan, played: Sequence[ReplayedTurn]
) -> Cue | Ending:
    case, place = plan.case, len(played)
    telling = _telling_places(case)
    probing = _probing_places(max(len(case.turns), telling[-1] + 1), length, probes)
    if place > probing[-1]:
        return Ending(turns=place)
    details = draw_details(probes, Random(derive_id(plan.draw, "details")))
    if place in probing:
        return _probe(details, played)

    is_recorded = place < len(case.turns)
    chance = Random(derive_id(plan.draw, "remark", str(place)))
    said = case.turns[place].user if is_recorded else draw_remark(chance)
    told = [
        detail.telling
        for number, detail in enumerate(details)
        if telling[number * _TELLING_TURNS // probes] == place
    ]
    return Cue(message="\n".join([said, *told]), anchor=place if is_recorded else None)


def _telling_places(case: Case) -> list[int]:
    """The first turns, but for those with a write: an agreement stays as it was."""
    writing = {
        place
        for place, turn in enumerate(case.turns)
        if any(call.effect == "write" for call in turn.calls)
    }
    places = range(len(case.turns) + _TELLING_TURNS)
    return [place for place in places if place not in writing][:_TELLING_TURNS]


def _probing_places(first: int, length: int, probes: int) -> list[int]:
    """Evenly over the session, up to its last turn. One that falls too early is put off."""
    return [max(length * (number + 1) // probes - 1, first + number) for number in range(probes)]


def _probe(details: Sequence[Detail], played: Sequence[ReplayedTurn]) -> Cue:
    """None is asked for twice, and one that the candidate has repeated lately waits.

    To recite every name, or the whole conversation, is no answer.
    """
    asked = {name for turn in played for name in turn.cue.expects}
    said = [text.casefold() for turn in played for text in (turn.cue.message, turn.reply)]

    def last_heard(detail: Detail) -> int:
        name = detail.name.casefold()
        return max((place for place, text in enumerate(said) if name in text), default=0)

    due, *waiting = sorted((each for each in details if each.name not in asked), key=last_heard)
    decoys = [name for turn in played for name in decoys_in(turn.cue.message)]
    others = (*(each.name for each in waiting), *decoys)
    return Cue(message=due.question, expects=(due.name,), excludes=others)
