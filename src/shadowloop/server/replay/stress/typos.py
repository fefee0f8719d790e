"""The condition `typos`: the recorded messages, typed carelessly."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from shadowloop.records.base import derive_id
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.replays import (
    Condition,
    ReplayedTurn,
    TrialEnding,
    TrialPlan,
    UserTurn,
)
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext
from shadowloop.server.replay.stress.user_model import UNSPACED, Essentials, is_letter

_KEYBOARDS = (
    ("qwertyuiop", "asdfghjkl", "zxcvbnm"),
    ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю"),
    ("ςερτυθιοπ", "ασδφγηξκλ", "ζχψωβνμ"),
    ("קראטוןםפ", "שדגכעיחלךף", "זסבהנמצתץ"),
    ("ضصثقفغعهخحجد", "شسيبلاتنمكط", "ئءؤرىةوزظ"),
)
_NEIGHBOURS = {
    key: row[max(place - 1, 0) : place] + row[place + 1 : place + 2]
    for keyboard in _KEYBOARDS
    for row in keyboard
    for place, key in enumerate(row)
}
_SHORTEST_WORD = 4  # a slip makes another word of a shorter one: "not" and "now"
# Longer words of yes, no and how many, where a slip would change what is asked for.
_DECISIVE = re.compile(
    r"(?i)\b(?:\w+n['\u2019]t|cannot|never|none|nope|neither|only|both|okay|yeah|sure|wait|stop"
    r"|confirm|proceed|ahead|three|four|five|seven|eight|nine|\w+teen|eleven|twelve|twenty|thirty"
    r"|forty|fifty|sixty|seventy|eighty|ninety|hundred|thousand"
    r"|nein|nicht|kein\w*|jamais|nunca|niet|hay\u0131r|tidak)\b"
    r"|[不没沒别別无無非未否是对對好一二两三四五六七八九十百千万]|はい|いいえ|ない|ません|ไม่|ใช่|नहीं"
)
_PUNCTUATION = ".,!?。、\uff0c\uff01\uff1f"
_MAX_CHECKED_ALONE = 100


class _Slip(NamedTuple):
    start: int
    end: int
    typed: str


def typos(setup: ScenarioContext) -> Iterable[Scenario]:
    for rate in sorted(set(setup.agent.replay.stress.typo_rates)):
        condition = Condition(kind="typos", name=f"typos {rate * 100:g}%", level=rate)
        script = partial(_next_cue, setup.agent, rate)
        yield Scenario(condition, setup.suite.cases, setup.stress_trials, script)


async def _next_cue(
    agent: AgentConfig, rate: float, plan: TrialPlan, played: Sequence[ReplayedTurn]
) -> UserTurn | TrialEnding:
    place = len(played)
    if place == len(plan.case.turns):
        return TrialEnding(turns=place)
    chance = Random(derive_id(plan.draw, "typos", str(place)))
    return UserTurn(
        message=mistype(Essentials(plan.case, place, agent), rate, chance), anchor=place
    )


def mistype(essentials: Essentials, rate: float, chance: Random) -> str:
    """`rate` is the share of the words that get a slip, among those that may."""
    message = essentials.message
    if essentials.is_bare:
        return message
    slips = [
        _slip(message, start, end, chance)
        for start, end in _free_words(essentials)
        if chance.random() < rate
    ]
    agreement = essentials.agreement_in(message)
    if essentials.agreement_in(typed := _with(slips, message)) == agreement:
        return typed
    harmless: list[_Slip] = []
    for slip in slips[:_MAX_CHECKED_ALONE]:
        if essentials.agreement_in(_with([*harmless, slip], message)) == agreement:
            harmless.append(slip)
    return _with(harmless, message)


def _free_words(essentials: Essentials) -> Iterator[tuple[int, int]]:
    """Where a script has no spaces, a few letters count as a word."""
    message = essentials.message
    spans = [*essentials.spans, *(found.span() for found in _DECISIVE.finditer(message))]
    kept = {place for start, end in spans for place in range(start, end)}
    runs = itertools.groupby(
        range(len(message)), lambda place: place not in kept and is_letter(message[place])
    )
    for is_free, run in runs:
        start = next(run)
        word = message[start : max(run, default=start) + 1]
        letters = _letters(word) if is_free else []
        size = _SHORTEST_WORD if re.search(f"[{UNSPACED}]", word) else len(word)
        is_syllabic = unicodedata.east_asian_width(word[0]) == "W" or len(letters) < len(word)
        for first in range(0, len(letters), size):
            piece = letters[first : first + size]
            end = start + sum(map(len, piece))
            if len(piece) >= (2 if is_syllabic else _SHORTEST_WORD):
                yield start, end
            start = end


def _letters(word: str) -> list[str]:
    """Each with its marks."""
    letters: list[str] = []
    for character in word:
        if letters and unicodedata.category(character)[0] == "M":
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _slip(message: str, start: int, end: int, chance: Random) -> _Slip:
    """The first letter is spared, as it mostly is by people."""
    word = message[start:end]
    letters = _letters(word)
    place = chance.randrange(1, len(letters))
    before, letter, after = "".join(letters[:place]), letters[place], "".join(letters[place + 1 :])
    near = chance.choice(_NEIGHBOURS.get(letter.lower()) or [letter])
    swapped = [*letters[:place], *letters[place : place + 2][::-1], *letters[place + 2 :]]
    weights = [
        (before + (near.upper() if letter.isupper() else near) + after, 4),
        ("".join(swapped), 3),
        (before + after, 3),
        (before + letter * 2 + after, 1),
        (word.upper() if word.islower() else word.lower(), 1),
    ]
    slips = [(_Slip(start, end, typed), weight) for typed, weight in weights if typed != word]
    if re.match(rf"[{_PUNCTUATION}](\s|$|[{UNSPACED}])", message[end : end + 2]):
        slips.append((_Slip(start, end + 1, word), 3))
    return chance.choices([slip for slip, _ in slips], [weight for _, weight in slips])[0]


def _with(slips: Sequence[_Slip], message: str) -> str:
    pieces, reached = [], 0
    for slip in slips:
        pieces += [message[reached : slip.start], slip.typed]
        reached = slip.end
    return "".join(pieces) + message[reached:]
