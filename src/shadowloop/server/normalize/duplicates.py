"""Merging the spans that several instrumentations recorded for one call."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from shadowloop.records.base import derive_id
from shadowloop.server.normalize.dialects.openinference import LANGCHAIN
from shadowloop.server.normalize.spans import ModelSpan, NormalizedSpan, SideCallSpan, ToolSpan

_SIDE_BY_SIDE = 16  # how many model calls back a twin is looked for
# The others go in pairs, each of which is taken from one span.
_FILLED = set(ModelSpan._fields) - {"usage", "cost_usd", "context", "prompt"}


def once_each(
    known: Sequence[NormalizedSpan], holder: Callable[[NormalizedSpan], NormalizedSpan | None]
) -> list[NormalizedSpan]:
    """`known` is in order of start. `holder` gives a span's nearest ancestor among them."""
    inner: dict[str, list[NormalizedSpan]] = defaultdict(list)
    outermost = []
    for span in known:
        outer = holder(span)
        if outer and type(outer.seen) is type(span.seen) and _is_same_call(outer, span):
            inner[outer.span_id].append(span)
        else:
            outermost.append(span)
    calls = [call for span in outermost for call in _calls_within(span, inner)] if inner else known
    if inner:
        calls = sorted(calls, key=lambda span: span.order)
    has_one_source = len({(span.scope, span.dialect) for span in calls}) == 1
    return list(calls) if has_one_source else _without_twin_tools(_without_twins(calls))


def _without_twin_tools(spans: list[NormalizedSpan]) -> list[NormalizedSpan]:
    """Drop another source's span of a tool call that our own SDK timed at the same moment."""
    ours: dict[str, deque[NormalizedSpan]] = defaultdict(deque)
    theirs = []
    for span in spans:
        if isinstance(span.seen, ToolSpan):
            if span.is_ours:
                ours[span.seen.tool].append(span)
            else:
                theirs.append((span.seen.tool, span))
    twins = set()
    for tool, span in theirs:
        waiting = ours[tool]
        while waiting and (waiting[0].end_ns or 0) < (span.start_ns or 0):
            waiting.popleft()
        if waiting and (waiting[0].start_ns or 0) <= (span.end_ns or 0):
            waiting.popleft()
            twins.add(span.span_id)
    return [span for span in spans if span.span_id not in twins] if twins else spans


def _is_same_call(outer: NormalizedSpan, inner: NormalizedSpan) -> bool:
    """The two are of one kind."""
    if isinstance(outer.seen, ToolSpan) and isinstance(inner.seen, ToolSpan):
        same_source = outer.source == inner.source  # then the tool really did call itself
        return outer.seen.tool == inner.seen.tool and not same_source
    return isinstance(inner.seen, (ModelSpan, SideCallSpan))


def _calls_within(
    top: NormalizedSpan, inner: dict[str, list[NormalizedSpan]]
) -> list[NormalizedSpan]:
    """The innermost spans are nearest to the wire. A span around several only adds them up."""
    calls, waiting = [], [top]
    while waiting:
        span = waiting.pop()
        below = inner.get(span.span_id, [])
        if len(below) > 1:
            waiting.extend(below)
        elif below:
            merged = _merge(below[0], span)
            inner[merged.span_id] = inner.get(below[0].span_id, [])
            waiting.append(merged)
        else:
            calls.append(span)
    return calls


def _without_twins(spans: Sequence[NormalizedSpan]) -> list[NormalizedSpan]:
    """Two sources that time overlapping calls with the same outcome have recorded one call."""
    kept: list[NormalizedSpan] = []
    unpaired: list[int] = []
    for span in spans:
        if not isinstance(span.seen, ModelSpan):
            kept.append(span)
            continue
        twin = next(
            (index for index in unpaired[-_SIDE_BY_SIDE:] if _are_twins(kept[index], span)), None
        )
        if twin is None:
            unpaired.append(len(kept))
            kept.append(span)
        else:
            kept[twin] = _merge_twins(kept[twin], span)
            unpaired.remove(twin)
    return kept


def _are_twins(earlier: NormalizedSpan, later: NormalizedSpan) -> bool:
    if earlier.source == later.source:
        return False
    first, second = earlier.seen, later.seen
    if not isinstance(first, ModelSpan) or not isinstance(second, ModelSpan):
        return False
    if earlier.end_ns is not None and (later.start_ns or 0) >= earlier.end_ns:
        return False
    if first.tokens and second.tokens:
        return first.tokens == second.tokens
    return first.wording is not None and first.wording == second.wording  # streams lack usage


def _merge_twins(earlier: NormalizedSpan, later: NormalizedSpan) -> NormalizedSpan:
    """The later is the client's, nearer to the wire. The framework's lies under the agent."""
    merged = _merge(later, earlier)
    if merged.run_span:
        return merged
    return merged._replace(span_id=earlier.span_id, parent_id=earlier.parent_id)


def _merge(preferred: NormalizedSpan, other: NormalizedSpan) -> NormalizedSpan:
    """Our SDK's span leads in any case, since it names its run and step. The other fills gaps."""
    if other.run_span and not preferred.run_span:
        preferred, other = other, preferred
    seen, said = preferred.seen, other.seen
    if isinstance(seen, ModelSpan) and isinstance(said, ModelSpan):
        if seen.usage is None:
            seen = seen._replace(usage=said.usage, cost_usd=said.cost_usd)
        if seen.context is None:
            seen = seen._replace(context=said.context, prompt=said.prompt or seen.prompt)
        blank = [name for name in _FILLED if getattr(seen, name) is None]
        seen = seen._replace(**{name: getattr(said, name) for name in blank})
    elif isinstance(seen, ToolSpan) and isinstance(said, ToolSpan) and not preferred.run_span:
        seen = ToolSpan._make(
            theirs if ours is None else ours for ours, theirs in zip(seen, said, strict=True)
        )
    return preferred._replace(
        seen=seen,
        agent=preferred.agent or other.agent,
        conversation=preferred.conversation or other.conversation,
    )


# One model call that two instrumentations recorded in two traces.
#
# LangChain's instrumentation never makes its spans current. Unless the application has a span of
# its own open, each span of the model client's instrumentation is then a whole trace: an echo.


class CallFingerprints(NamedTuple):
    """Marks of a trace's model calls. A trace is an echo if another claims one of its `lone`."""

    claimed: frozenset[str] = frozenset()
    lone: frozenset[str] = frozenset()


def mark_calls(spans: Collection[NormalizedSpan]) -> CallFingerprints:
    claimed = [span for span in spans if span.dialect == LANGCHAIN.name]
    if claimed:
        return CallFingerprints(
            claimed=frozenset(filter(None, (next(_marks(s), None) for s in claimed)))
        )
    if len(spans) == 1:
        [span] = spans
        if span.parent_id is None and span.run_span is None:
            return CallFingerprints(lone=frozenset(_marks(span)))
    return CallFingerprints()


def index_keys(side: str, marks: Iterable[str]) -> list[str]:
    """`side` is a field of `CallFingerprints`."""
    return [f"{side} {mark}" for mark in sorted(marks)]


def _marks(span: NormalizedSpan) -> Iterator[str]:
    """The surest first. LangChain does not keep the id of a streamed reply."""
    seen = span.seen
    if not isinstance(seen, ModelSpan):
        return
    if seen.response_id:
        yield derive_id(span.service, repr(seen.tokens), seen.response_id)
    if seen.wording:
        yield derive_id(span.service, repr(seen.tokens), repr(seen.wording))
