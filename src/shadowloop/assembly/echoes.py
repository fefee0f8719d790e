"""One model call that two instrumentations recorded in two traces.

LangChain's instrumentation never makes its spans current. Unless the application has a span of
its own open, each span of the model client's instrumentation is then a whole trace: an echo.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from shadowloop.assembly.dialects.langchain import LANGCHAIN
from shadowloop.assembly.observations import ModelSeen, Observation
from shadowloop.records.ids import derive_id


class Marks(NamedTuple):
    """Marks of a trace's model calls. A trace is an echo if another claims one of its `lone`."""

    claimed: frozenset[str] = frozenset()
    lone: frozenset[str] = frozenset()


def mark_calls(spans: Collection[Observation]) -> Marks:
    claimed = [span for span in spans if span.dialect == LANGCHAIN.name]
    if claimed:
        return Marks(claimed=frozenset(filter(None, (next(_marks(s), None) for s in claimed))))
    if len(spans) == 1:
        [span] = spans
        if span.parent_id is None and span.run_span is None:
            return Marks(lone=frozenset(_marks(span)))
    return Marks()


def index_keys(side: str, marks: Iterable[str]) -> list[str]:
    """`side` is a field of `Marks`."""
    return [f"{side} {mark}" for mark in sorted(marks)]


def _marks(span: Observation) -> Iterator[str]:
    """The surest first. LangChain does not keep the id of a streamed reply."""
    seen = span.seen
    if not isinstance(seen, ModelSeen):
        return
    if seen.response_id:
        yield derive_id(span.service, repr(seen.tokens), seen.response_id)
    if seen.wording:
        yield derive_id(span.service, repr(seen.tokens), repr(seen.wording))
