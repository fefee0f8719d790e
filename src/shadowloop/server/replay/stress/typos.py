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
from shadowloop.server.replay.stress.user_model import UNSPACED, MessageEssentials, is_letter

_KEYBOARDS = (
    ("qwertyuiop", "asdfghjkl", "zxcvbnm"),
    ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю"),
    ("ςερτυθιοπ", "ασδφγηξκλ", "ζχψωβνμ"),
    ("קראטוןםפ", "שדגכעיחלךף", "זסבהנמצתץ"),
    ("ضصثقفغعهخحجد", "شسيبلاتنمكط", "ئءؤرىةوزظ"),
)
_NEIGHBOURS = {
    key: row[max(index - 1, 0) : index] + row[index + 1 : index + 2]
    for keyboard in _KEYBOARDS
    for row in keyboard
    for index, key in enumerate(row)
}
_MIN_WORD_LENGTH = 4  # A typo turns a shorter word into another, as "not" into "now".
# Longer words of yes, no and how many, where a typo would change what is asked for.
_DECISIVE = re.compile(
    r"(?i)\b(?:\w+n['\u2019]t|cannot|never|none|nope|neither|only|both|okay|yeah|sure|wait|stop"
    r"|confirm|proceed|ahead|three|four|five|seven|eight|nine|\w+teen|eleven|twelve|twenty|thirty"
    r"|forty|fifty|sixty|seventy|eighty|ninety|hundred|thousand"
    r"|nein|nicht|kein\w*|jamais|nunca|niet|hay\u0131r|tidak)\b"
    r"|[不没沒别別无無非未否是对對好一二两三四五六七八九十百千万]|はい|いいえ|ない|ません|ไม่|ใช่|नहीं"
)
_PUNCTUATION = ".,!?。、\uff0c\uff01\uff1f"
_MAX_CHECKED_ALONE = 100


class _Typo(NamedTuple):
    """The text that is typed in place of one span of a message."""

    start: int
    end: int
    typed: str


def typos(context: ScenarioContext) -> Iterable[Scenario]:
    """Yield a scenario for each typo rate."""
    for rate in sorted(set(context.agent.replay.stress.typo_rates)):
        condition = Condition(kind="typos", name=f"typos {rate * 100:g}%", level=rate)
        script = partial(_next_user_turn, context.agent, rate)
        yield Scenario(condition, context.suite.cases, context.stress_trials, script)


async def _next_user_turn(
    agent: AgentConfig, rate: float, plan: TrialPlan, played: Sequence[ReplayedTurn]
) -> UserTurn | TrialEnding:
    index = len(played)
    if index == len(plan.case.turns):
        return TrialEnding(turns=index)
    rng = Random(derive_id(plan.draw, "typos", str(index)))
    return UserTurn(
        message=mistype(MessageEssentials(plan.case, index, agent), rate, rng), anchor=index
    )


def mistype(essentials: MessageEssentials, rate: float, rng: Random) -> str:
    """Return the message with typos, none of which changes its essentials.

    `rate` is the share of the words that get a typo, among those that may.
    """
    message = essentials.message
    if essentials.is_bare:
        return message
    made_typos = [
        _typo_in(message, start, end, rng)
        for start, end in _changeable_words(essentials)
        if rng.random() < rate
    ]
    agreement = essentials.agreement_in(message)
    if essentials.agreement_in(typed := _apply(made_typos, message)) == agreement:
        return typed
    harmless: list[_Typo] = []
    for typo in made_typos[:_MAX_CHECKED_ALONE]:
        if essentials.agreement_in(_apply([*harmless, typo], message)) == agreement:
            harmless.append(typo)
    return _apply(harmless, message)


def _changeable_words(essentials: MessageEssentials) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each word that may get a typo.

    Where a script has no spaces, a few letters count as a word.
    """
    message = essentials.message
    spans = [*essentials.spans, *(found.span() for found in _DECISIVE.finditer(message))]
    protected = {index for start, end in spans for index in range(start, end)}
    runs = itertools.groupby(
        range(len(message)), lambda index: index not in protected and is_letter(message[index])
    )
    for is_changeable, run in runs:
        start = next(run)
        word = message[start : max(run, default=start) + 1]
        letters = _letters(word) if is_changeable else []
        size = _MIN_WORD_LENGTH if re.search(f"[{UNSPACED}]", word) else len(word)
        is_syllabic = unicodedata.east_asian_width(word[0]) == "W" or len(letters) < len(word)
        for first in range(0, len(letters), size):
            piece = letters[first : first + size]
            end = start + sum(map(len, piece))
            if len(piece) >= (2 if is_syllabic else _MIN_WORD_LENGTH):
                yield start, end
            start = end


def _letters(word: str) -> list[str]:
    """Return the letters of a word, each with its accents and vowel signs."""
    letters: list[str] = []
    for character in word:
        if letters and unicodedata.category(character)[0] == "M":
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _typo_in(message: str, start: int, end: int, rng: Random) -> _Typo:
    """Return a random typo for one word. It spares the first letter, as people mostly do."""
    word = message[start:end]
    letters = _letters(word)
    index = rng.randrange(1, len(letters))
    before, letter, after = "".join(letters[:index]), letters[index], "".join(letters[index + 1 :])
    near = rng.choice(_NEIGHBOURS.get(letter.lower()) or [letter])
    swapped = [*letters[:index], *letters[index : index + 2][::-1], *letters[index + 2 :]]
    weights = [
        (before + (near.upper() if letter.isupper() else near) + after, 4),
        ("".join(swapped), 3),
        (before + after, 3),
        (before + letter * 2 + after, 1),
        (word.upper() if word.islower() else word.lower(), 1),
    ]
    options = [(_Typo(start, end, typed), weight) for typed, weight in weights if typed != word]
    if re.match(rf"[{_PUNCTUATION}](\s|$|[{UNSPACED}])", message[end : end + 2]):
        options.append((_Typo(start, end + 1, word), 3))
    return rng.choices([typo for typo, _ in options], [weight for _, weight in options])[0]


def _apply(made_typos: Sequence[_Typo], message: str) -> str:
    pieces, reached = [], 0
    for typo in made_typos:
        pieces += [message[reached : typo.start], typo.typed]
        reached = typo.end
    return "".join(pieces) + message[reached:]
