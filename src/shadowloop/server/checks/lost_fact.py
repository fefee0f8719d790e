"""The `lost_fact` assertion, which finds facts that a summary of the history left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from shadowloop.formats.values import CUT_MARK, leaves
from shadowloop.records.events import Event, InputMessage, PromptEvent, ToolCallEvent
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import Finding
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import matches, name_words
from shadowloop.rules.tool_calls import is_failure
from shadowloop.server.checks.identifiers import (
    contains_identifier,
    identifier_key,
    identifier_keys,
    identifiers_in_arguments,
    identifiers_in_prose,
    pattern_matches,
)
from shadowloop.server.config.root import AgentConfig

_NUMBER = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,4})?"
_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}")
_MONEY = re.compile(
    rf"[$€£¥] ?({_NUMBER})|(?<![\w.,])({_NUMBER}) ?(?:[€£]|(?:dollars|euros?|usd|eur|gbp)\b)", re.I
)
_MONEY_WORDS = frozenset(("amount", "price", "total", "cost", "budget"))
# Only the newest facts are kept.
_MAX_FACTS = 200
# Two prompts have the same task if this much of their instructions is equal.
_OPENING_CHARS = 80


@dataclass(frozen=True, slots=True)
class _KeyFact:
    """An identifier, an amount or a match of `key_facts` that the agent must not lose."""

    text: str
    origin: str
    """Where it came from, in the words that the finding uses."""
    amount: float | None = None


class LostFactAssertion(Assertion):
    """Finds facts that were dropped when the history was summarised or cut.

    Few prompts are cut, so events are queued and their facts are extracted only when one is.
    """

    event_types = (PromptEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._queued: list[InputMessage | ToolCallEvent] = []
        self._facts: dict[object, _KeyFact] = {}
        self._last_prompt: PromptView | None = None
        self._since_last = 0  # The index in `_queued` at which the last prompt came.
        self._has_tools = False

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, PromptEvent) or not (before := self._cut_from(event)):
            return
        # What came after the last prompt may be summarised before any prompt has shown it.
        fresh = (
            self._extract_facts(self._queued[self._since_last :])
            if before is self._last_prompt
            else {}
        )
        then, now = _texts(before), _texts(event.prompt)
        if any(CUT_MARK in text for text in now):
            return  # The model was shown more than was recorded.
        lost = [
            fact
            for key, fact in self._all_facts().items()
            if not _is_in(fact, now) and (key in fresh or _is_in(fact, then))
        ]
        if lost:
            names = ", ".join(fact.text for fact in lost[:3]) + (", …" if len(lost) > 3 else "")
            yield violation(
                event.step,
                "lost_fact",
                f"the history was summarised or cut, and no longer holds {quote(names)}",
                lost=[{"fact": quote(fact.text), "from": fact.origin} for fact in lost[:20]],
                messages_before=before.length,
                messages_after=event.prompt.length,
            )

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            if event.after:
                self._facts, self._queued = self._all_facts(), []
            if self._cut_from(event):  # A fact that was lost is not reported again.
                now = _texts(event.prompt)
                self._facts = {key: fact for key, fact in self._facts.items() if _is_in(fact, now)}
            self._has_tools |= bool(event.prompt.tools)
            self._last_prompt, self._since_last = event.prompt, len(self._queued)
        elif isinstance(event, (InputMessage, ToolCallEvent)):
            self._queued.append(event)

    def _cut_from(self, event: PromptEvent) -> PromptView | None:
        """Return the earlier prompt of which this one is a shortened version, if there is one.

        A router, a guardrail or a loop over documents does not count: it is shown only what its
        task needs.
        """
        before = _previous_prompt_of_task(event)
        if before is None or event.prompt.tools:
            return before
        had_history = any(message.role == "assistant" for message in before.messages)
        return before if had_history and not self._has_tools else None

    def _all_facts(self) -> dict[object, _KeyFact]:
        facts = self._facts | self._extract_facts(self._queued)
        return dict([*facts.items()][-_MAX_FACTS:])

    def _extract_facts(self, events: list[InputMessage | ToolCallEvent]) -> dict[object, _KeyFact]:
        facts: dict[object, _KeyFact] = {}
        for event in events:
            for fact in self._facts_in(event):
                facts.setdefault(fact.amount or identifier_key(fact.text), fact)
        return facts

    def _facts_in(self, event: InputMessage | ToolCallEvent) -> Iterator[_KeyFact]:
        patterns = self._rules.key_facts
        if isinstance(event, InputMessage):
            found = pattern_matches(patterns, event.text) if event.by != "system" else []
            if event.by == "user":
                found += identifiers_in_prose(event.text)
                for money in _MONEY.finditer(event.text):
                    yield _KeyFact(money[0], "the user", _parse_number(money[1] or money[2]))
            yield from (_KeyFact(text, f"the {event.by}") for text in found)
        elif event.call.origin == "model" and not is_failure(event.call):
            tool, arguments = event.call.tool, event.call.arguments or ""
            for name, text in identifiers_in_arguments(arguments):
                if not matches(name.lower(), self._rules.idempotency_keys):
                    yield _KeyFact(text, f"{tool}.{name}")
            for name, value in leaves(arguments):
                if value and not isinstance(value, str) and _MONEY_WORDS & set(name_words(name)):
                    yield _KeyFact(str(value), f"{tool}.{name}", abs(value))
            for text in pattern_matches(patterns, event.call.result or ""):
                yield _KeyFact(text, tool)


def _previous_prompt_of_task(event: PromptEvent) -> PromptView | None:
    """Return the previous prompt if it had the same task: the same instructions and tools."""
    before, now = event.after, event.prompt
    if before is None or not event.is_whole or before.tools != now.tools:
        return None
    shorter, longer = sorted((_opening(before), _opening(now)), key=len)
    return before if longer.startswith(shorter) else None


def _opening(prompt: PromptView) -> str:
    first = next(iter(prompt.system or prompt.history[:1]), None)
    is_instruction = first is not None and first.role in ("system", "developer")
    return re.sub(r"\d", "", first.text[:_OPENING_CHARS]) if first and is_instruction else ""


def _texts(prompt: PromptView) -> list[str]:
    texts = []
    for message in (*prompt.system, *prompt.messages):
        texts.append(message.text)
        texts += (request.arguments for request in message.requests)
        texts += (result.content for result in message.results)
    return texts


def _is_in(fact: _KeyFact, texts: list[str]) -> bool:
    if fact.amount is not None:
        return any(fact.amount in _numbers(text) for text in texts)
    key = identifier_key(fact.text)
    return any(key in identifier_keys(text) for text in texts) or any(
        contains_identifier(key, text) for text in texts
    )


@cache_by_text
def _numbers(text: str) -> frozenset[float]:
    return frozenset(map(_parse_number, _NUMBERS.findall(text)))


def _parse_number(number: str) -> float:
    return float(number.replace(",", ""))
