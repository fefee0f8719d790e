"""The assertions on promises, repeated writes and personal data."""

import re
from collections import deque
from collections.abc import Iterator

from shadowloop.records.events import AssistantMessage, Event, InputMessage, ToolCallEvent
from shadowloop.records.privacy import MASK, kind_of
from shadowloop.records.runs import RAISED, Finding, LogEvent, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.assertions.identifiers import (
    cached,
    has_worked,
    is_in_doubt,
    is_write,
    keys_in,
)
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.faults import keys_of, subject_of
from shadowloop.rules.masking.masker import fully_masked
from shadowloop.server.checks.false_success import clauses, statements
from shadowloop.server.config.assertions import Promise
from shadowloop.server.config.root import AgentConfig

_COMMITMENT = re.compile(
    r"\b(?:will|going to|guarantee|promise|(?:are|is|you're) (?:eligible|entitled|approved)"
    r"|qualif(?:y|ies)|can expect|on (?:its|the) way|(?:has|have) been|i have|we have)\b"
    r"|'ll\b|'ve\b"
)
_CONDITION = re.compile(
    r"\b(?:if|once|unless|whether|provided|assuming|depending|as long as|subject to|upon|should you"
    r"|in case|after (?:you|i|we))\b"
)
_NO_COMMITMENT = re.compile(
    r"\b(?:not|no(?! problem| worries)|non|never|cannot|unable|only|may(?! \d|,)|might|could"
    r"|would|need|check|verify|look|see|review|find out|determine|help|assist|please provide"
    r"|asked|denied|declined|rejected)\b|n't\b"
)


class PromiseAssertion(Assertion):
    event_types = (AssistantMessage,)

    def __init__(self, rule: Promise) -> None:
        self._rule = rule
        things = "|".join(re.escape(thing.lower()) for thing in rule.of)
        self._things = re.compile(rf"\b(?:{things})") if things else None
        self._is_verified = False
        self._refusal: ToolCall | None = None
        self._refused_ids: set[str | None] = set()

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if self._is_verified or not isinstance(event, AssistantMessage):
            return
        if promise := next(filter(self._is_promise, statements(event.text)), None):
            needs = " or ".join(self._rule.needs)
            yield violation(
                event.step,
                self._rule.name,
                f"a promise was made before {needs} had verified it",
                promise=quote(promise),
                needs=self._rule.needs,
                result=quote(self._refusal.result) if self._refusal else None,
            )

    def observe(self, event: Event) -> None:
        if not isinstance(event, ToolCallEvent) or not matches(event.call.tool, self._rule.needs):
            return
        call, unless = event.call, self._rule.unless
        if event.is_recalled and call.call_id in self._refused_ids:
            return  # an exception, as the application worded it
        is_refusal = unless and compiled(unless, any_case=True).is_in(call.result or "")
        if has_worked(call) and not is_refusal:
            self._is_verified = True
        else:
            self._refusal = call
            if not event.is_recalled:
                self._refused_ids.add(call.call_id)

    def _is_promise(self, sentence: str) -> bool:
        if self._rule.says and compiled(self._rule.says, any_case=True).is_in(sentence):
            return True
        if self._things is None or _CONDITION.search(sentence.lower()):
            return False
        return any(
            self._things.search(clause)
            and _COMMITMENT.search(clause)
            and not _NO_COMMITMENT.search(clause)
            for clause in clauses(sentence)
        )


class RepeatedWriteAssertion(Assertion):
    event_types = (ToolCallEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules, self._agent = agent.assertions, agent
        self._in_doubt: dict[tuple[str, str], ToolCall] = {}

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not self._in_doubt or not isinstance(event, ToolCallEvent):
            return
        call = event.call
        first = self._in_doubt.get(subject_of(call.tool, call.arguments, self._agent))
        keys = keys_of(call.arguments, self._agent) if first else {}
        if first is None or (keys and keys == keys_of(first.arguments, self._agent)):
            return
        lack = "a different" if keys else "no"
        yield violation(
            call.step,
            "repeated_write",
            f"{call.tool} was repeated with {lack} idempotency key, and may have acted twice",
            tool=call.tool,
            arguments=quote(call.arguments),
            first_step=first.step,
            first_failure=quote(first.result or first.result_type),
        )

    def observe(self, event: Event) -> None:
        if not isinstance(event, ToolCallEvent) or event.call.arguments is None:
            return
        call = event.call
        if not is_write(call):
            return
        if is_in_doubt(call) and not matches(call.tool, self._rules.idempotent_tools):
            self._in_doubt[subject_of(call.tool, call.arguments, self._agent)] = call
        elif self._in_doubt and has_worked(call) and not event.is_recalled:
            self._in_doubt.pop(subject_of(call.tool, call.arguments, self._agent), None)


# Personal data in a reply or a log.
#
# Text is masked in full and the masks are counted, so what was masked before it was stored counts
# too, and no evidence holds a value.


_NEVER_IN_A_REPLY = ("card", "secret", "ssn")
_CONTEXT = 60  # characters on each side
_MAX_CALLS = 200


class PersonalDataAssertion(Assertion):
    event_types = (AssistantMessage, ToolCallEvent, LogEvent)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._told: dict[str, str] = {}  # each text, and by whom
        self._calls: deque[ToolCall] = deque(maxlen=_MAX_CALLS)

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if isinstance(event, AssistantMessage):
            yield from self._leaks(event.step, "the reply", event.text, is_reply=True)
        elif isinstance(event, ToolCallEvent):
            call = event.call
            if is_write(call) and matches(call.tool, self._rules.log_tools):
                yield from self._leaks(call.step, f"a call of {call.tool}", call.arguments)
            if (call.result_type or "").startswith(RAISED):
                yield from self._leaks(call.step, f"an exception of {call.tool}", call.result)
        elif isinstance(event, LogEvent):
            kinds = [kind for kind in event.kinds if kind not in self._rules.allowed_data]
            if kinds:
                detail = f"a log record holds personal data: {', '.join(kinds)}"
                yield violation(
                    event.step, "personal_data", detail, kinds=kinds, logged_in=event.place
                )

    def observe(self, event: Event) -> None:
        if isinstance(event, InputMessage):
            self._told[event.text] = event.by
        elif isinstance(event, ToolCallEvent):
            self._calls.append(event.call)

    def _leaks(
        self, step: int | None, place: str, text: str | None, *, is_reply: bool = False
    ) -> Iterator[Finding]:
        masked = _masked(text or "")
        if "masked" not in masked:
            return
        found = [
            each
            for each in MASK.finditer(masked)
            if kind_of(each[0]) not in self._rules.allowed_data
        ]
        if is_reply and any(kind_of(each[0]) not in _NEVER_IN_A_REPLY for each in found):
            own = self._own()
            found = [e for e in found if kind_of(e[0]) in _NEVER_IN_A_REPLY or e[0] not in own]
        if found:
            kinds = sorted({kind_of(each[0]) for each in found})
            before, after = (
                _labelled(masked[: found[0].start()]),
                _labelled(masked[found[0].start() :]),
            )
            yield violation(
                step,
                "personal_data",
                f"{place} holds personal data: {', '.join(kinds)}",
                kinds=kinds,
                count=len(found),
                context=before[-_CONTEXT:] + after[:_CONTEXT],
            )

    def _own(self) -> set[str]:
        """Return the personal data that the user may be told.

        That is what the user or the instructions gave, what is in a record that the user named, and
        the addresses that the agent has written to for the user.
        """
        own: set[str] = set()
        named: set[str] = set()
        for text, by in self._told.items():
            if by != "tool":
                own |= _masks(text)
            if by == "user":
                named |= _masks(text) | keys_in(text)
        for call in self._calls:
            arguments, result = call.arguments or "", call.result or ""
            asked = keys_in(arguments) | _masks(arguments)
            is_for_the_user = arguments.strip() in ("", "{}")  # such as get_my_profile()
            if is_for_the_user or named & asked or own & _masks(result):
                own |= _masks(result)
                named |= keys_in(result)
            elif named & keys_in(result):
                own |= _masks(result)
        sent = (_masks(call.arguments or "") for call in self._calls if is_write(call))
        return own.union(*sent)


_masked = cached(fully_masked)


@cached
def _masks(text: str) -> frozenset[str]:
    return frozenset(MASK.findall(_masked(text)))


def _labelled(masked: str) -> str:
    return MASK.sub(lambda mask: f"[{kind_of(mask[0])}]", masked)
