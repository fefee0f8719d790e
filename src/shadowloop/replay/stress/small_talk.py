"""What the user of a long session says, beside the task. None of it asks for any action."""

import re
from dataclasses import dataclass
from random import Random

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
