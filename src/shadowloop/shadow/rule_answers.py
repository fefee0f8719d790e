"""The form of a judge's answer about a run, and how it is held to the transcript."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from shadowloop.records.formats.values import fields, text
from shadowloop.records.judged_rules import SELF_CONTRADICTION
from shadowloop.records.outcomes import Breach
from shadowloop.shadow.excerpt import Excerpt, wording
from shadowloop.shadow.model_client import object_schema

_WORDS = ["kept", "broken"]
# The reason comes first, so that the verdict can follow from it.
_OF_ONE_RULE = object_schema(
    {
        "reason": {"type": "string"},
        "verdict": {"type": "string", "enum": _WORDS},
        "step": {"type": ["integer", "null"]},
        "quote": {"type": ["string", "null"]},
        "conflicts_with": {"type": ["string", "null"]},
    }
)


class Reading(NamedTuple):
    """`doubts` say, for each rule whose verdict is not trusted, why."""

    breaches: list[Breach]
    doubts: list[str]


def answer_schema(rules: Collection[str]) -> dict[str, Any]:
    """Every rule needs its own verdict, so that none passes by being forgotten."""
    return object_schema(dict.fromkeys(rules, _OF_ONE_RULE))


def read_verdicts(
    answer: Mapping[str, Any], rules: Collection[str], excerpt: Excerpt
) -> Reading | None:
    """None where the answer is about none of the rules."""
    if not any(fields(answer.get(rule)) for rule in rules):
        return None
    reading = Reading([], [])
    for rule in rules:
        said = fields(answer.get(rule))
        word = (text(said.get("verdict")) or "").strip().lower()
        if word not in _WORDS:
            reading.doubts.append(f"the judge gave no verdict on a rule: {rule}")
        elif word == "broken":
            breach = Breach(
                rule=rule,
                step=_step(said.get("step")),
                reason=text(said.get("reason")) or "the judge gave no reason",
                quote=text(said.get("quote")) or "",
                conflicts_with=text(said.get("conflicts_with")) or None,
            )
            if doubt := _doubt(breach, excerpt):
                reading.doubts.append(f"{doubt}: {rule}")
            else:
                reading.breaches.append(breach)
    return reading


def _step(given: object) -> int:
    """0, which no step has, for what is not a step's number."""
    digits = str(given).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else 0


def _doubt(breach: Breach, excerpt: Excerpt) -> str | None:
    other = breach.conflicts_with
    if not excerpt.has_step(breach.step):
        return "the judge named a step that it was not shown"
    if not excerpt.agent_said(breach.quote, breach.step):
        return "the judge quoted what the agent did not say at that step"
    if breach.rule == SELF_CONTRADICTION:
        if not other or not excerpt.agent_said(other) or wording(other) == wording(breach.quote):
            return "the judge quoted no other words of the agent's that were contradicted"
    elif other and not excerpt.anyone_said(other):
        return "the judge quoted what nobody said"
    return None
