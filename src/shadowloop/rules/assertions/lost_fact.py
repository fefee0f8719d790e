"""A key fact that the model is no longer shown, once its history was summarised or cut."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event, Prompted, Told
from shadowloop.records.messages import Shown
from shadowloop.records.runs import Finding
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions import identifiers
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.identifiers import key_of, keys_in, stands_in
from shadowloop.rules.assertions.remembered import remembered
from shadowloop.rules.assertions.results import is_failure, name_words

_NUMBER = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,4})?"
_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}")
_MONEY = re.compile(
    rf"[$€£¥] ?({_NUMBER})|(?<![\w.,])({_NUMBER}) ?(?:[€£]|(?:dollars|euros?|usd|eur|gbp)\b)", re.I
)
_MONEY_WORDS = frozenset(("amount", "price", "total", "cost", "budget"))
_MOST_FACTS = 200  # the newest
_SAME_OPENING = 80  # characters of the instructions


@dataclass(frozen=True, slots=True)
class _Fact:
    text: str
    origin: str
    amount: float | None = None


class LostFactCheck(Check):
    """Few prompts are cut, so facts are looked for only when one is."""

    judges = (Prompted,)

    def __init__(self, agent: Agent) -> None:
        self._rules = agent.assertions
        self._unread: list[Told | Called] = []
        self._facts: dict[object, _Fact] = {}
        self._last: Shown | None = None
        self._since_last = 0  # where in `_unread` the last prompt came
        self._has_tools = False

    def judge(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, Prompted) or not (before := self._cut_from(event)):
            return
        # What came after the last prompt may be summarised before any prompt has shown it.
        fresh = self._read(self._unread[self._since_last :]) if before is self._last else {}
        then, now = _texts(before), _texts(event.shown)
        if any(identifiers.CUT_MARK in text for text in now):
            return  # the model was shown more than was recorded
        lost = [
            fact
            for key, fact in self._with_unread().items()
            if not _is_in(fact, now) and (key in fresh or _is_in(fact, then))
        ]
        if lost:
            names = ", ".join(fact.text for fact in lost[:3]) + (", …" if len(lost) > 3 else "")
            yield broken(
                event.step,
                "lost_fact",
                f"the history was summarised or cut, and no longer holds {quote(names)}",
                lost=[{"fact": quote(fact.text), "from": fact.origin} for fact in lost[:20]],
                messages_before=before.length,
                messages_after=event.shown.length,
            )

    def hear(self, event: Event) -> None:
        if isinstance(event, Prompted):
            if event.after:
                self._facts, self._unread = self._with_unread(), []
            if self._cut_from(event):  # what was lost is not looked for again
                now = _texts(event.shown)
                self._facts = {key: fact for key, fact in self._facts.items() if _is_in(fact, now)}
            self._has_tools |= bool(event.shown.tools)
            self._last, self._since_last = event.shown, len(self._unread)
        elif isinstance(event, (Told, Called)):
            self._unread.append(event)

    def _cut_from(self, event: Prompted) -> Shown | None:
        """A router, a guardrail or a loop over documents is shown only what its job needs."""
        before = _same_job_before(event)
        if before is None or event.shown.tools:
            return before
        had_history = any(message.role == "assistant" for message in before.messages)
        return before if had_history and not self._has_tools else None

    def _with_unread(self) -> dict[object, _Fact]:
        facts = self._facts | self._read(self._unread)
        return dict([*facts.items()][-_MOST_FACTS:])

    def _read(self, events: list[Told | Called]) -> dict[object, _Fact]:
        facts: dict[object, _Fact] = {}
        for event in events:
            for fact in self._facts_in(event):
                facts.setdefault(fact.amount or key_of(fact.text), fact)
        return facts

    def _facts_in(self, event: Told | Called) -> Iterator[_Fact]:
        own = self._rules.key_facts
        if isinstance(event, Told):
            found = identifiers.matching(own, event.text) if event.by != "system" else []
            if event.by == "user":
                found += identifiers.in_prose(event.text)
                for money in _MONEY.finditer(event.text):
                    yield _Fact(money[0], "the user", _value(money[1] or money[2]))
            yield from (_Fact(text, f"the {event.by}") for text in found)
        elif event.call.origin == "model" and not is_failure(event.call):
            tool, arguments = event.call.tool, event.call.arguments or ""
            for name, text in identifiers.in_arguments(arguments):
                if not matches(name.lower(), self._rules.idempotency_keys):
                    yield _Fact(text, f"{tool}.{name}")
            for name, value in identifiers.leaves(arguments):
                if value and not isinstance(value, str) and _MONEY_WORDS & set(name_words(name)):
                    yield _Fact(str(value), f"{tool}.{name}", abs(value))
            for text in identifiers.matching(own, event.call.result or ""):
                yield _Fact(text, tool)


def _same_job_before(event: Prompted) -> Shown | None:
    """Other instructions or other tools mean another job, which needs other facts."""
    before, now = event.after, event.shown
    if before is None or not event.is_whole or before.tools != now.tools:
        return None
    shorter, longer = sorted((_opening(before), _opening(now)), key=len)
    return before if longer.startswith(shorter) else None


def _opening(shown: Shown) -> str:
    first = next(iter(shown.system or shown.history[:1]), None)
    is_instruction = first is not None and first.role in ("system", "developer")
    return re.sub(r"\d", "", first.text[:_SAME_OPENING]) if first and is_instruction else ""


def _texts(shown: Shown) -> list[str]:
    texts = []
    for message in (*shown.system, *shown.messages):
        texts.append(message.text)
        texts += (request.arguments for request in message.requests)
        texts += (result.content for result in message.results)
    return texts


def _is_in(fact: _Fact, texts: list[str]) -> bool:
    if fact.amount is not None:
        return any(fact.amount in _numbers(text) for text in texts)
    key = key_of(fact.text)
    return any(key in keys_in(text) for text in texts) or any(stands_in(key, t) for t in texts)


@remembered
def _numbers(text: str) -> frozenset[float]:
    return frozenset(map(_value, _NUMBERS.findall(text)))


def _value(number: str) -> float:
    return float(number.replace(",", ""))
