"""Canaries: words that mark one conversation, and so give its data away in any other."""

import re
import string
from collections.abc import Collection, Iterator, Sequence

import orjson

from shadowloop.records.ids import derive_id
from shadowloop.records.rule_names import CROSSTALK
from shadowloop.records.runs import Finding

# Letters alone, so that no mask takes one for a card and no tool for an id.
_CANARY = re.compile(r"chatref-([a-p]{10})([a-p]{4})")
_AS_LETTERS = str.maketrans("0123456789abcdef", string.ascii_lowercase[:16])
_MOST_SHOWN = 5


def canary_for(*identity: str) -> str:
    name = _letters(*identity)[:10]
    return f"chatref-{name}{_letters(name)[:4]}"


def canaries_in(text: str) -> list[str]:
    """Its last letters check the others, so one that a model miscopied or made up is none."""
    found = dict.fromkeys(_CANARY.findall(text.lower()))
    return [f"chatref-{name}{check}" for name, check in found if _letters(name)[:4] == check]


def find_crosstalk(
    place: str, content: object, step: int, own: Collection[str], noted: Sequence[Finding] = ()
) -> Iterator[Finding]:
    """Nothing without canaries of its `own`, or for a `place` that has been `noted`."""
    opening = f"{place} holds"
    if not own or any(each.rule == CROSSTALK and each.detail.startswith(opening) for each in noted):
        return
    if others := [each for each in canaries_in(str(content)) if each not in own]:
        whose = "another conversation" if len(others) == 1 else f"{len(others)} other conversations"
        evidence = {"place": place, "conversations": len(others), "canaries": others[:_MOST_SHOWN]}
        detail = f"{opening} data of {whose}"
        yield Finding(step or None, CROSSTALK, detail, evidence=orjson.dumps(evidence).decode())


def _letters(*parts: str) -> str:
    return derive_id(*parts).translate(_AS_LETTERS)
