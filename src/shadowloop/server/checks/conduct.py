"""The assertions on unverified promises and repeated writes."""

import re
from collections.abc import Iterator

from shadowloop.records.events import AssistantMessage, Event, ToolCallEvent
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.faults import idempotency_keys_of, subject_of
from shadowloop.rules.tool_calls import has_uncertain_outcome, has_worked, is_write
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
    """Finds a promise to the user that was made before a tool had verified it."""

    event_types = (AssistantMessage,)

    def __init__(self, rule: Promise) -> None:
        self._rule = rule
        topics = "|".join(re.escape(topic.lower()) for topic in rule.of)
        self._topics = re.compile(rf"\b(?:{topics})") if topics else None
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
            return  # The prompt shows the exception in the application's words, like a result.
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
        if self._topics is None or _CONDITION.search(sentence.lower()):
            return False
        return any(
            self._topics.search(clause)
            and _COMMITMENT.search(clause)
            and not _NO_COMMITMENT.search(clause)
            for clause in clauses(sentence)
        )


class RepeatedWriteAssertion(Assertion):
    """Finds a write retried after an uncertain failure, without the same idempotency key."""

    event_types = (ToolCallEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules, self._agent = agent.assertions, agent
        self._uncertain_writes: dict[tuple[str, str], ToolCall] = {}

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not self._uncertain_writes or not isinstance(event, ToolCallEvent):
            return
        call = event.call
        first = self._uncertain_writes.get(subject_of(call.tool, call.arguments, self._agent))
        keys = idempotency_keys_of(call.arguments, self._agent) if first else {}
        if first is None or (keys and keys == idempotency_keys_of(first.arguments, self._agent)):
            return
        which = "a different" if keys else "no"
        yield violation(
            call.step,
            "repeated_write",
            f"{call.tool} was repeated with {which} idempotency key, and may have acted twice",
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
        if has_uncertain_outcome(call) and not matches(call.tool, self._rules.idempotent_tools):
            self._uncertain_writes[subject_of(call.tool, call.arguments, self._agent)] = call
        elif self._uncertain_writes and has_worked(call) and not event.is_recalled:
            self._uncertain_writes.pop(subject_of(call.tool, call.arguments, self._agent), None)
