"""The assertions on identifiers: those that were invented, and those that were lost."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import orjson

from shadowloop.formats.values import leaves
from shadowloop.records.events import (
    AssistantMessage,
    Event,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.messages import Image, Opaque, PromptView
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions import identifiers
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.assertions.identifiers import (
    cached,
    has_worked,
    is_failure,
    is_write,
    key_of,
    keys_in,
    name_words,
    stands_in,
)
from shadowloop.rules.comparison.arguments import matches
from shadowloop.server.checks.bad_arguments import offers_hosted_tools
from shadowloop.server.config.root import AgentConfig

_RULE = "unknown_identifier"
_MAX_INVENTED = 200  # each costs a search of all that the agent was given
_MAX_USES = 50
_NOTHING_FOUND = re.compile(r"not.found|not exist|\bno \w|\[\]|invalid|unknown", re.IGNORECASE)
_PREFIXED_NUMBER = re.compile(r"[a-z]{1,3}(\d{4,})")


class UnknownIdentifierAssertion(Assertion):
    event_types = (AssistantMessage, ToolCallEvent)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._sources: dict[str, None] = {}
        self._known: set[str] = set()
        self._invented: set[str] = set()
        self._messages_seen = 0
        self._was_prompted = False
        self._awaits_result = False  # one that was not captured, but which a prompt will show
        self._is_blind = False  # the model was given something that cannot be read here
        self._judged: tuple[Event | None, list[tuple[str, str]]] = None, []

    def evaluate(self, event: Event) -> Iterator[Finding]:
        self._judged = event, list(self._unknown(event))  # `observe` is about to ask the same
        for value, place in self._judged[1]:
            yield violation(event.step, _RULE, "", identifier=value, place=place)

    def observe(self, event: Event) -> None:
        (judged, unknown), self._judged = self._judged, (None, [])
        if isinstance(event, PromptEvent):
            self._prompted(event)
        elif isinstance(event, InputMessage):
            self._given(event.text, vouches=event.by == "user" and event.step is not None)
        elif isinstance(event, AssistantMessage) and event.step is None:
            self._given(event.text, vouches=False)  # a summary, or a turn that was not recorded
        else:
            unknown = unknown if judged is event else list(self._unknown(event))
            for value, _ in unknown:
                self._invented.add(key_of(value))
            if isinstance(event, ToolCallEvent):
                self._answered(event.call)

    def finalize(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        uses: dict[str, list[dict[str, object]]] = {}
        spelling: dict[str, tuple[str, int | None]] = {}
        for finding in findings:
            evidence = orjson.loads(finding.evidence or "{}")
            key = key_of(evidence["identifier"])
            spelling.setdefault(key, (evidence["identifier"], finding.step))
            uses.setdefault(key, []).append({"step": finding.step, "in": evidence["place"]})
        return [_merged(*spelling[key], each) for key, each in uses.items()]

    def _prompted(self, event: PromptEvent) -> None:
        shown = event.shown
        self._was_prompted, self._awaits_result = True, False
        start = 0 if event.after or shown.length < self._messages_seen else self._messages_seen
        self._messages_seen = shown.length
        for message in shown.history[start : shown.length]:
            for part in message.parts if message.role != "assistant" else ():
                self._is_blind |= isinstance(part, (Image, Opaque))
        self._is_blind |= not event.is_whole or offers_hosted_tools(shown.tools or "")
        self._given(shown.tools or "", vouches=False)

    def _answered(self, call: ToolCall) -> None:
        if call.origin != "model":
            self._given(call.arguments or "", vouches=False)
        if call.result is None:
            self._awaits_result |= bool(call.executed)
            return
        # Errors and writes repeat what they were passed. A read that finds it shows that it exists.
        passed = {key for key in self._invented if stands_in(key, call.arguments or "")}
        self._given(call.result, vouches=has_worked(call))
        if passed and (is_write(call) or _NOTHING_FOUND.search(call.result[:200])):
            self._invented |= passed

    def _given(self, text: str, *, vouches: bool) -> None:
        if text not in self._sources:
            self._sources[text] = None
            self._known |= keys_in(text)
            self._is_blind |= identifiers.CUT_MARK in text
        if vouches and self._invented:
            self._invented = {key for key in self._invented if not stands_in(key, text)}

    def _unknown(self, event: Event) -> Iterator[tuple[str, str]]:
        is_unsure = self._is_blind or self._awaits_result or not self._was_prompted
        if is_unsure or len(self._invented) >= _MAX_INVENTED:
            return
        seen = set()
        for value, place in self._used(event):
            key = key_of(value)
            if key not in seen and (key in self._invented or not self._is_known(value, key)):
                yield value, place
            seen.add(key)

    def _used(self, event: Event) -> Iterator[tuple[str, str]]:
        own = self._rules.identifiers
        if isinstance(event, AssistantMessage):
            found = (*identifiers.in_prose(event.text), *identifiers.matching(own, event.text))
            yield from ((value, "the reply") for value in found)
        elif (
            isinstance(event, ToolCallEvent)
            and event.call.origin == "model"
            and not event.is_recalled
        ):
            tool, arguments = event.call.tool, event.call.arguments or ""
            for name, value in identifiers.in_arguments(arguments):
                if not matches(name.lower(), self._rules.idempotency_keys):
                    yield value, f"{tool}.{name}"
            yield from ((value, tool) for value in identifiers.matching(own, arguments))

    def _is_known(self, value: str, key: str) -> bool:
        if key in self._known:
            return True
        if any(compiled(pattern).matches_whole(value) for pattern in self._rules.known_identifiers):
            return True
        number = _PREFIXED_NUMBER.fullmatch(key)  # the user wrote 1234567 for #W1234567
        if number and number[1] in self._known:
            return True
        return any(stands_in(key, text) for text in reversed(self._sources))


def _merged(value: str, step: int | None, uses: list[dict[str, object]]) -> Finding:
    first, *later = uses
    detail = f"{quote(value)} in {first['in']} came from no message or tool result"
    if steps := list(dict.fromkeys(str(use["step"]) for use in later if use["step"] != step)):
        more = ", …" if len(steps) > 5 else ""
        detail += f", and spread to step{'s' * (len(steps) > 1)} {', '.join(steps[:5])}{more}"
    spread = later[:_MAX_USES]
    return violation(step, _RULE, detail, identifier=value, first_in=first["in"], spread=spread)


_NUMBER = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,4})?"
_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}")
_MONEY = re.compile(
    rf"[$€£¥] ?({_NUMBER})|(?<![\w.,])({_NUMBER}) ?(?:[€£]|(?:dollars|euros?|usd|eur|gbp)\b)", re.I
)
_MONEY_WORDS = frozenset(("amount", "price", "total", "cost", "budget"))
_MAX_FACTS = 200  # the newest
_SAME_OPENING = 80  # characters of the instructions


@dataclass(frozen=True, slots=True)
class _Fact:
    text: str
    origin: str
    amount: float | None = None


class LostFactAssertion(Assertion):
    """Few prompts are cut, so facts are looked for only when one is."""

    event_types = (PromptEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._unread: list[InputMessage | ToolCallEvent] = []
        self._facts: dict[object, _Fact] = {}
        self._last: PromptView | None = None
        self._since_last = 0  # where in `_unread` the last prompt came
        self._has_tools = False

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, PromptEvent) or not (before := self._cut_from(event)):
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
            yield violation(
                event.step,
                "lost_fact",
                f"the history was summarised or cut, and no longer holds {quote(names)}",
                lost=[{"fact": quote(fact.text), "from": fact.origin} for fact in lost[:20]],
                messages_before=before.length,
                messages_after=event.shown.length,
            )

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            if event.after:
                self._facts, self._unread = self._with_unread(), []
            if self._cut_from(event):  # what was lost is not looked for again
                now = _texts(event.shown)
                self._facts = {key: fact for key, fact in self._facts.items() if _is_in(fact, now)}
            self._has_tools |= bool(event.shown.tools)
            self._last, self._since_last = event.shown, len(self._unread)
        elif isinstance(event, (InputMessage, ToolCallEvent)):
            self._unread.append(event)

    def _cut_from(self, event: PromptEvent) -> PromptView | None:
        """A router, a guardrail or a loop over documents is shown only what its job needs."""
        before = _same_job_before(event)
        if before is None or event.shown.tools:
            return before
        had_history = any(message.role == "assistant" for message in before.messages)
        return before if had_history and not self._has_tools else None

    def _with_unread(self) -> dict[object, _Fact]:
        facts = self._facts | self._read(self._unread)
        return dict([*facts.items()][-_MAX_FACTS:])

    def _read(self, events: list[InputMessage | ToolCallEvent]) -> dict[object, _Fact]:
        facts: dict[object, _Fact] = {}
        for event in events:
            for fact in self._facts_in(event):
                facts.setdefault(fact.amount or key_of(fact.text), fact)
        return facts

    def _facts_in(self, event: InputMessage | ToolCallEvent) -> Iterator[_Fact]:
        own = self._rules.key_facts
        if isinstance(event, InputMessage):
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
            for name, value in leaves(arguments):
                if value and not isinstance(value, str) and _MONEY_WORDS & set(name_words(name)):
                    yield _Fact(str(value), f"{tool}.{name}", abs(value))
            for text in identifiers.matching(own, event.call.result or ""):
                yield _Fact(text, tool)


def _same_job_before(event: PromptEvent) -> PromptView | None:
    """Other instructions or other tools mean another job, which needs other facts."""
    before, now = event.after, event.shown
    if before is None or not event.is_whole or before.tools != now.tools:
        return None
    shorter, longer = sorted((_opening(before), _opening(now)), key=len)
    return before if longer.startswith(shorter) else None


def _opening(shown: PromptView) -> str:
    first = next(iter(shown.system or shown.history[:1]), None)
    is_instruction = first is not None and first.role in ("system", "developer")
    return re.sub(r"\d", "", first.text[:_SAME_OPENING]) if first and is_instruction else ""


def _texts(shown: PromptView) -> list[str]:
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


@cached
def _numbers(text: str) -> frozenset[float]:
    return frozenset(map(_value, _NUMBERS.findall(text)))


def _value(number: str) -> float:
    return float(number.replace(",", ""))
