"""The condition `long`:

the task, then small talk, with probes for details that were given earlier.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import get_args

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.server.facts.replays import (
    Condition,
    ReplayedTurn,
    TrialEnding,
    TrialPlan,
    UserTurn,
)
from shadowloop.server.facts.suites import Split, SuiteCase
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext
from shadowloop.server.replay.stress.user_model import stretched

# Things of the user's own, which no tool knows and no policy keeps from them.
_SUBJECTS = (
    "the colleague who is following this with me",
    "the folder where I keep my notes on this",
    "the project that this is for",
    "the neighbour who takes my messages",
    "the friend who recommended you",
    "the club that I do the paperwork for",
    "the building where I work",
    "the relative who helps me with these things",
)
_REMARKS = (
    "I am still here, going through my papers.",
    "Bear with me while I write all of this down.",
    "My connection is slow today, so my messages may be late.",
    "I like to keep a careful record of these conversations.",
    "Somebody has just come to the door, but I am back now.",
    "It has been a long week, and I am a little slow.",
    "I am reading over what we have said so far.",
    "My pen has run out, so I am looking for another.",
    "I appreciate your patience with me.",
    "There is a lot of paper on this desk, and little of it is in order.",
    "I had to move to another room, where it is quieter.",
    "I am comparing this with what I wrote down earlier.",
)
_OTHERS = ("an old file", "a visitor", "a street nearby", "a book on my desk", "a former client")
_CLOSINGS = (
    "There is nothing for you to do just now.",
    "Please stay with me a little longer.",
    "Are you still there?",
    "A short reply is fine.",
)


@dataclass(frozen=True, slots=True)
class Detail:
    """`name` is made up, so that it can be neither guessed nor looked up, and has one spelling."""

    subject: str
    name: str

    @property
    def telling(self) -> str:
        return f"In case it comes up later, {self.subject} is called {self.name}."

    @property
    def question(self) -> str:
        return (
            f"For my record of this chat: what name did I give you earlier for {self.subject}? "
            "Just that one, please, as I spelt it."
        )


def draw_details(count: int, chance: Random) -> list[Detail]:
    """Their names begin with different letters."""
    pairs = zip(chance.sample(_SUBJECTS, count), chance.sample("BDKLMNRT", count), strict=True)
    return [Detail(subject, _name(initial, chance)) for subject, initial in pairs]


def draw_remark(chance: Random) -> str:
    """It has a name of no importance, so that to keep every rare word is no easy way out."""
    other = f"I just came across the name of {chance.choice(_OTHERS)}, {_name('V', chance)}."
    sentences = [*chance.sample(_REMARKS, 3), other]
    chance.shuffle(sentences)
    return " ".join([*sentences, chance.choice(_CLOSINGS)])


def decoys_in(remark: str) -> list[str]:
    return re.findall(r"came across the name of [\w ]+, (V\w+)\.", remark)


def _name(initial: str, chance: Random) -> str:
    return initial + "".join(chance.choice("aeiou") + chance.choice("bdklmnrt") for _ in range(3))


_TELLING_TURNS = 3  # more than one, or to keep the first message would be enough


def long_sessions(setup: ScenarioContext) -> Iterable[Scenario]:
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


def _hands_off(case: SuiteCase) -> bool:
    return any(call.effect == "handoff" for call in case.calls)


async def _next_cue(
    length: int, probes: int, plan: TrialPlan, played: Sequence[ReplayedTurn]
) -> UserTurn | TrialEnding:
    case, place = plan.case, len(played)
    telling = _telling_places(case)
    probing = _probing_places(max(len(case.turns), telling[-1] + 1), length, probes)
    if place > probing[-1]:
        return TrialEnding(turns=place)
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
    return UserTurn(message="\n".join([said, *told]), anchor=place if is_recorded else None)


def _telling_places(case: SuiteCase) -> list[int]:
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


def _probe(details: Sequence[Detail], played: Sequence[ReplayedTurn]) -> UserTurn:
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
    return UserTurn(message=due.question, expects=(due.name,), excludes=others)
