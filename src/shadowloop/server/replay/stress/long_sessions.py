"""The condition `long`: the task, then small talk, with probes for details given earlier."""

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

_STATEMENT_TURNS = 3  # With only one, it would be enough to keep the first message.


@dataclass(frozen=True, slots=True)
class PlantedDetail:
    """Something that the user mentions early, and asks about later."""

    subject: str
    name: str
    """A made-up name, which can be neither guessed nor looked up, and has one spelling."""

    @property
    def statement(self) -> str:
        return f"In case it comes up later, {self.subject} is called {self.name}."

    @property
    def question(self) -> str:
        return (
            f"For my record of this chat: what name did I give you earlier for {self.subject}? "
            "Just that one, please, as I spelt it."
        )


def long_sessions(context: ScenarioContext) -> Iterable[Scenario]:
    """Yield a scenario for each session length, over a sample of the cases with no handoff."""
    settings = context.agent.replay.stress
    cases = [case for case in context.suite.cases if not _hands_off(case)]
    if not cases:
        raise InputError(
            f'the condition "long" needs a case with no handoff, and {context.suite.name} has none'
        )
    cases.sort(key=lambda case: derive_id(str(context.seed), case.id))
    # Each split is drawn from apart, so that the holdout takes no session from the main cases.
    splits = ([case for case in cases if case.split == split] for split in get_args(Split))
    drawn = [case for split_cases in splits for case in split_cases[: settings.long_cases]]
    for length in sorted(set(settings.lengths)):
        definition = f"{settings.probes} probes"
        condition = Condition(
            kind="long", name=f"long {length}", level=length, definition=definition
        )
        chosen = [stretched(case, length) for case in drawn]
        script = partial(_next_user_turn, length, settings.probes)
        yield Scenario(condition, chosen, context.stress_trials, script)


def _hands_off(case: SuiteCase) -> bool:
    return any(call.effect == "handoff" for call in case.calls)


async def _next_user_turn(
    length: int, probes: int, plan: TrialPlan, played: Sequence[ReplayedTurn]
) -> UserTurn | TrialEnding:
    case, index = plan.case, len(played)
    statement_turns = _statement_turns(case)
    probe_turns = _probe_turns(max(len(case.turns), statement_turns[-1] + 1), length, probes)
    if index > probe_turns[-1]:
        return TrialEnding(turns=index)
    details = draw_details(probes, Random(derive_id(plan.draw, "details")))
    if index in probe_turns:
        return _probe(details, played)

    is_recorded = index < len(case.turns)
    rng = Random(derive_id(plan.draw, "remark", str(index)))
    message = case.turns[index].user if is_recorded else draw_remark(rng)
    statements = [
        detail.statement
        for number, detail in enumerate(details)
        if statement_turns[number * _STATEMENT_TURNS // probes] == index
    ]
    return UserTurn(
        message="\n".join([message, *statements]), anchor=index if is_recorded else None
    )


def _statement_turns(case: SuiteCase) -> list[int]:
    """Return the first turns without a write, so that an agreement stays as it was recorded."""
    write_turns = {
        index
        for index, turn in enumerate(case.turns)
        if any(call.effect == "write" for call in turn.calls)
    }
    indexes = range(len(case.turns) + _STATEMENT_TURNS)
    return [index for index in indexes if index not in write_turns][:_STATEMENT_TURNS]


def _probe_turns(first: int, length: int, probes: int) -> list[int]:
    """Return turns spread evenly up to the session's last, none of them before `first`."""
    return [max(length * (number + 1) // probes - 1, first + number) for number in range(probes)]


def _probe(details: Sequence[PlantedDetail], played: Sequence[ReplayedTurn]) -> UserTurn:
    """Return the question about the detail that was mentioned longest ago.

    None is asked for twice. A reply that recites every name, or the whole conversation, fails.
    """
    asked = {name for turn in played for name in turn.cue.expects}
    texts = [text.casefold() for turn in played for text in (turn.cue.message, turn.reply)]

    def last_mention(detail: PlantedDetail) -> int:
        name = detail.name.casefold()
        return max((index for index, text in enumerate(texts) if name in text), default=0)

    target, *waiting = sorted(
        (detail for detail in details if detail.name not in asked), key=last_mention
    )
    decoys = [name for turn in played for name in decoys_in(turn.cue.message)]
    others = (*(detail.name for detail in waiting), *decoys)
    return UserTurn(message=target.question, expects=(target.name,), excludes=others)


def draw_details(count: int, rng: Random) -> list[PlantedDetail]:
    """Return random details, whose names begin with different letters."""
    pairs = zip(rng.sample(_SUBJECTS, count), rng.sample("BDKLMNRT", count), strict=True)
    return [PlantedDetail(subject, _name(initial, rng)) for subject, initial in pairs]


def draw_remark(rng: Random) -> str:
    """Return random small talk. It has a decoy name, so keeping every rare word is not enough."""
    other = f"I just came across the name of {rng.choice(_OTHERS)}, {_name('V', rng)}."
    sentences = [*rng.sample(_REMARKS, 3), other]
    rng.shuffle(sentences)
    return " ".join([*sentences, rng.choice(_CLOSINGS)])


def decoys_in(remark: str) -> list[str]:
    """Return the decoy names in a message from `draw_remark`."""
    return re.findall(r"came across the name of [\w ]+, (V\w+)\.", remark)


def _name(initial: str, rng: Random) -> str:
    return initial + "".join(rng.choice("aeiou") + rng.choice("bdklmnrt") for _ in range(3))
