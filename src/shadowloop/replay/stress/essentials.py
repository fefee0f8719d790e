"""What a reworded message must still say, for its case's criteria to be fair."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from shadowloop.records.config import Agent
from shadowloop.records.patterns import compiled
from shadowloop.records.privacy import MASK
from shadowloop.records.suites import Case, NamedCall
from shadowloop.rules.assertions.confirmation import is_agreement
from shadowloop.rules.assertions.identifiers import leaves

# Thai, Lao, Myanmar, Khmer, kana and ideographs, which are written without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_SPACED = rf"[^\W{UNSPACED}]"
_TOKEN = re.compile(rf"[#$€£¥₹@+-]?{_SPACED}+(?:[-.,:/@+?=&]+{_SPACED}+)*%?")
_CODED = re.compile(r"[\d@_/]|\w\.\w\w")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_MOST_WORDS_OF_A_VALUE = 8  # more is prose, such as a summary for a handoff
_MOST_LETTERS_OF_A_BARE_ANSWER = 12
_SHORTEST_IDENTIFIER = 3


class Essentials:
    """Those of one of the user's messages."""

    def __init__(self, case: Case, place: int, agent: Agent) -> None:
        turn = case.turns[place]
        self.message = turn.user
        self.leads_to_write = any(call.effect == "write" for call in turn.calls)
        self._agreements = [rule.agrees for rule in agent.assertions.confirmation if rule.agrees]
        found = [*_coded(self.message), *MASK.finditer(self.message)]
        folded = self.message.casefold()
        for value in _used_values(case):
            if value.casefold() in folded:  # to compile a pattern for each value is slow
                found += _whole(value).finditer(self.message)
        self.spans = sorted({each.span() for each in found})

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(self.message[start:end] for start, end in self.spans))

    @property
    def is_bare(self) -> bool:
        """A yes, a no or some values, with next to nothing around them, in any language."""
        kept = {place for start, end in self.spans for place in range(start, end)}
        rest = "".join(each for place, each in enumerate(self.message) if place not in kept)
        letters = sum(map(_weight, rest))
        return letters <= _MOST_LETTERS_OF_A_BARE_ANSWER and len(re.findall(r"\s\w", rest)) < 2

    def lost_in(self, text: str) -> list[str]:
        return [value for value in self.values if not holds(text, value)]

    def agreement_in(self, text: str) -> list[bool]:
        """As the confirmation assertions read it, which would else blame the candidate."""
        own = (compiled(each, any_case=True).is_in(text) for each in self._agreements)
        return [is_agreement(text), *own]


def holds(text: str, value: str) -> bool:
    return _whole(value).search(text) is not None


def identifiers_in(calls: Iterable[NamedCall]) -> list[str]:
    """Without a leading sign, which people leave out of "#W17"."""
    tokens = (token[0] for text in _texts(calls) for token in _coded(text))
    bare = (token.lstrip("#$€£¥₹@+-") for token in tokens)
    return sorted({each for each in bare if len(each) >= _SHORTEST_IDENTIFIER})


def numbers_in(text: str) -> set[str]:
    """Without their separators, and without cents of zero."""
    return {re.sub(r"[.,]00$|\D", "", number) for number in _NUMBER.findall(text)}


def is_letter(character: str) -> bool:
    """Vowel signs and accents are marks to Unicode."""
    return unicodedata.category(character)[0] in "LM"


def _weight(character: str) -> int:
    return is_letter(character) * (2 if unicodedata.east_asian_width(character) == "W" else 1)


def _coded(text: str) -> Iterator[re.Match[str]]:
    """Numbers, amounts, dates, identifiers and addresses."""
    return (token for token in _TOKEN.finditer(text) if _CODED.search(token[0]))


def _texts(calls: Iterable[NamedCall]) -> list[str]:
    values = (value for call in calls for _, value in leaves(call.arguments_text))
    texts = (value.strip() for value in values if isinstance(value, str))
    return [text for text in texts if 0 < len(text.split()) <= _MOST_WORDS_OF_A_VALUE]


def _used_values(case: Case) -> set[str]:
    """With each name in them: the user may have given "Ann Rossi" as "Rossi, Ann"."""
    texts = [text.replace("_", " ").strip() for text in _texts(case.calls)]
    names = [word for text in texts for word in re.findall(r"\w{3,}", text) if word[0].isupper()]
    return {text for text in (*texts, *names) if len(text) > 1}


def _whole(value: str) -> re.Pattern[str]:
    """A short value in capitals is a code: the state "IN" is not the word "in"."""
    is_code = len(value) <= 3 and value.isupper()
    # Korean joins its particles to the word before.
    pattern = rf"(?<!{_SPACED}){re.escape(value)}(?![^\W{UNSPACED}\uac00-\ud7a3]|[.,]\d)"
    return re.compile(pattern, 0 if is_code else re.IGNORECASE)
