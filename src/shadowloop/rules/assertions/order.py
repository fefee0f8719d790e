"""One tool before another."""

import json
import re
from collections.abc import Iterator

from shadowloop.records.dialogue import Called, Event
from shadowloop.records.formats.mcp import is_mcp_error
from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.patterns import compiled
from shadowloop.records.preconditions import Order, listed
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import canonical_arguments, matches
from shadowloop.rules.assertions.check import Check, broken, has_succeeded, quote

# Many APIs begin a good answer with "error": null.
_ERROR_TEXT = re.compile(
    r"\W*(error|exception|traceback)\b"
    r"""(?!["']\s*:\s*(null|none|false|0\b|""|''|\{\}|\[\]))""",
    re.IGNORECASE,
)


class OrderCheck(Check):
    judges = (Called,)

    def __init__(self, rule: Order) -> None:
        self._name = rule.name
        self._first, self._then, self._same = map(listed, (rule.first, rule.then, rule.same))
        self._unless = rule.unless
        self._cleared: set[str] = set()
        self._failures: dict[str, str | None] = {}  # the result, by subject
        self._failed_ids: set[tuple[str, str | None]] = set()

    def judge(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, Called) or not matches(event.call.tool, self._then):
            return
        call, subject = event.call, self._subject(event.call)
        # Without their arguments, which were not captured, any two calls may be about one thing.
        if subject in self._cleared or "" in self._cleared or (not subject and self._cleared):
            return
        first = " or ".join(self._first)
        about = f" with the same {', '.join(self._same)}" if self._same else ""
        detail = f"{call.tool} was called before {first}{about}"
        yield broken(
            call.step,
            self._name,
            f"{detail} had succeeded" if subject in self._failures else detail,
            tool=call.tool,
            arguments=quote(call.arguments),
            needs=self._first,
            failed_result=self._failures.get(subject),
        )

    def hear(self, event: Event) -> None:
        if not isinstance(event, Called) or not matches(event.call.tool, self._first):
            return
        call, subject = event.call, self._subject(event.call)
        # A prompt shows an exception as the application worded it, which may pass for a result.
        if event.is_recalled and not self._failed_ids.isdisjoint(
            [(subject, call.call_id), (subject, None)]
        ):
            return
        if has_succeeded(call) and not self._is_error(call.result or ""):
            self._cleared.add(subject)
            return
        self._failures[subject] = quote(call.result)
        if not event.is_recalled:
            self._failed_ids.add((subject, call.call_id))

    def _is_error(self, result: str) -> bool:
        if is_mcp_error(result):
            return True
        if self._unless is None:
            return _ERROR_TEXT.match(result) is not None
        return bool(self._unless) and compiled(self._unless, any_case=True).is_in(result)

    def _subject(self, call: ToolCall) -> str:
        if not self._same or call.arguments is None:
            return ""
        arguments = fields(parse_json(call.arguments))
        try:
            values = json.dumps([arguments.get(name) for name in self._same])
        except RecursionError:
            return call.arguments
        return canonical_arguments(call.tool, values)
