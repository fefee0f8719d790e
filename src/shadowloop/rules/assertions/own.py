"""Assertions that the user wrote in Python."""

import itertools
import traceback
from collections.abc import Iterable, Iterator, Sequence

from shadowloop.records.assertions import OwnAssertion
from shadowloop.records.conduct import Call, Conduct, Line
from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event, Said, Told
from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.runs import Finding, Run
from shadowloop.rules.assertions.check import MOST_FINDINGS, broken, quote
from shadowloop.rules.assertions.checker import is_recalled


class OwnChecks:
    """One follows one conversation."""

    def __init__(self, agent: Agent, earlier: Iterable[Event] = ()) -> None:
        self._assertions = agent.assertions.loaded
        self._earlier = list(_as_given(earlier)) if self._assertions else []

    def check(self, run: Run, events: Sequence[Event]) -> list[Finding]:
        """A run that is still arriving would seem to have left undone what it has yet to do."""
        if not self._assertions:
            return []
        self._earlier += _as_given(filter(is_recalled, events))
        conduct = Conduct(
            agent=run.agent,
            version=run.version,
            status=run.status,
            success=run.success,
            labels=dict(run.labels),
            events=tuple(_as_given(event for event in events if not is_recalled(event))),
            earlier=tuple(self._earlier),
        )
        self._earlier += conduct.events
        return [
            finding
            for assertion in (self._assertions if run.complete else ())
            for finding in itertools.islice(_apply(assertion, conduct), MOST_FINDINGS)
        ]


def _as_given(events: Iterable[Event]) -> Iterator[Line | Call]:
    for event in events:
        if isinstance(event, Called):
            call = event.call
            arguments = fields(parse_json(call.arguments))
            yield Call(call.step, call.tool, arguments, call.result, call.failed, call.effect)
        elif isinstance(event, Said):
            yield Line(event.step, "agent", event.text)
        elif isinstance(event, Told) and event.by == "user":
            yield Line(event.step, "user", event.text)


def _apply(assertion: OwnAssertion, conduct: Conduct) -> Iterator[Finding]:
    """An assertion that cannot run must neither stop ingest nor pass for one that holds."""
    rule = assertion.name
    try:
        answer = assertion.function(conduct)
        for complaint in answer if isinstance(answer, (Iterator, list)) else [answer]:
            if complaint is not None and complaint is not True:
                yield _finding(rule, complaint)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code may raise anything)
        place = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError):
            detail = _plain(error) or place.line or f"{rule} does not hold"
        else:
            detail = f"the assertion itself raised {type(error).__name__}: {_plain(error)}"
        yield broken(None, rule, detail, function=place.name, line=place.lineno)


def _finding(rule: str, complaint: object) -> Finding:
    match complaint:
        case (Call() as call, detail):
            evidence = {"tool": call.tool, "arguments": _plain(call.arguments)}
            return broken(call.step, rule, _plain(detail), **evidence, result=quote(call.result))
        case (Line() as line, detail):
            return broken(line.step, rule, _plain(detail), **{f"{line.by}_said": quote(line.text)})
        case False:
            return broken(None, rule, f"{rule} does not hold")
        case str():
            return broken(None, rule, _plain(complaint))
    raise TypeError(f"give a sentence, or a call or line and a sentence, not {complaint!r:.60}")


def _plain(value: object) -> str:
    return quote(str(value).encode(errors="replace").decode()) or ""
