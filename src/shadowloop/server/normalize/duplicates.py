"""Merging the spans that several instrumentations recorded for one call.

Within a trace, such spans are either nested or side by side, and `merge_duplicates` makes one of
them. Across traces, `fingerprint_calls` lets the pipeline match them. One
instrumentation can also spread a call over several spans, which `join_fragments` joins.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shadowloop.records.base import derive_id
from shadowloop.records.messages import Message
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.facts.fact import LANGSMITH_EXPORT
from shadowloop.server.normalize.dialects.langsmith import LANGSMITH
from shadowloop.server.normalize.dialects.openinference import LANGCHAIN
from shadowloop.server.normalize.spans import ModelSpan, NormalizedSpan, SideCallSpan, ToolSpan

_MAX_LOOK_BACK = 16  # How many earlier model calls may be a duplicate.
_SAME_MOMENT_NS = 5_000_000
# Usage goes with its cost, and context with its prompt, so each pair is taken from one span.
_MERGED_SINGLY = set(ModelSpan._fields) - {"usage", "cost_usd", "context", "prompt"}


def merge_duplicates(
    spans: Sequence[NormalizedSpan], parent_of: Callable[[NormalizedSpan], NormalizedSpan | None]
) -> list[NormalizedSpan]:
    """Return the spans with each call in them only once.

    `spans` are in order of their start. `parent_of` gives a span's nearest ancestor among them.
    """
    inner: dict[str, list[NormalizedSpan]] = defaultdict(list)
    outermost = []
    for span in spans:
        outer = parent_of(span)
        if outer and type(outer.detail) is type(span.detail) and _is_same_call(outer, span):
            inner[outer.span_id].append(span)
        else:
            outermost.append(span)
    calls = [call for span in outermost for call in _merge_nested(span, inner)] if inner else spans
    if inner:
        calls = sorted(calls, key=lambda span: span.order)
    has_one_source = len({(span.scope, span.dialect) for span in calls}) == 1
    return list(calls) if has_one_source else _drop_duplicate_tools(_merge_overlapping(calls))


def join_fragments(spans: Sequence[NormalizedSpan]) -> list[NormalizedSpan]:
    """Return the spans with each call's fragments as one. `spans` are in order of their start."""
    joined: list[NormalizedSpan] = []
    begun: dict[object, list[int]] = defaultdict(list)
    for span in spans:
        if span.fragment is None:
            joined.append(span)
            continue
        is_block = span.fragment == "block"
        waiting = begun[span.parent_id if is_block else None, getattr(span.detail, "tool", None)]
        if is_block and waiting and _follows_at_once(joined[waiting[-1]], span):
            joined[waiting[-1]] = _with_block(joined[waiting[-1]], span)
        elif span.fragment == "end" and waiting:
            given = getattr(span.detail, "arguments", None)
            recent = reversed(waiting[-_MAX_LOOK_BACK:])
            same = (at for at in recent if getattr(joined[at].detail, "arguments", None) == given)
            waiting.remove(at := next(same, waiting[-1]))
            outcome = _merge(joined[at], span)
            joined[at] = outcome._replace(
                end_ns=span.start_ns, status=span.status, error=span.error
            )
        else:
            waiting += [] if span.fragment == "end" else [len(joined)]
            joined.append(span)
    return joined


def _follows_at_once(earlier: NormalizedSpan, later: NormalizedSpan) -> bool:
    """Return whether a block is of the same reply as the one before it.

    A block's span ends when the next block comes. A new reply's span began with its request.
    """
    return abs((later.start_ns or 0) - (earlier.end_ns or 0)) <= _SAME_MOMENT_NS


def _with_block(reply: NormalizedSpan, block: NormalizedSpan) -> NormalizedSpan:
    first, last = reply.detail, block.detail
    if not isinstance(first, ModelSpan) or not isinstance(last, ModelSpan):
        return reply
    decision = first.decision or last.decision
    if first.decision and last.decision:
        decision = replace(first.decision, parts=(*first.decision.parts, *last.decision.parts))
    billed = last if last.usage else first  # Each block repeats the usage as it stood then.
    detail = first._replace(
        decision=decision,
        usage=billed.usage,
        cost_usd=billed.cost_usd,
        finish_reason=last.finish_reason,
    )
    return reply._replace(
        detail=detail, end_ns=block.end_ns, status=block.status, error=block.error
    )


def without_exported_copies(spans: Mapping[str, NormalizedSpan]) -> Mapping[str, NormalizedSpan]:
    """Return a trace's spans without the exported runs that LangSmith's SDK has also sent."""
    exported = [span for span in spans.values() if span.scope == LANGSMITH_EXPORT]
    sent = {_timing(span): key for key, span in spans.items() if exported and _is_sent_run(span)}
    if not sent:
        return spans
    copies = {span.span_id: sent[_timing(span)] for span in exported if _timing(span) in sent}
    return {
        key: span._replace(parent_id=copies.get(span.parent_id or "", span.parent_id))
        for key, span in spans.items()
        if key not in copies
    }


def _is_sent_run(span: NormalizedSpan) -> bool:
    return span.dialect == LANGSMITH.name and span.scope != LANGSMITH_EXPORT


def _timing(span: NormalizedSpan) -> str:
    """Return what a LangSmith run and its span share: their kind, and times in microseconds.

    The span's ids are random, and no attribute has the run's. The SDK passes the times through a
    float, so they are rounded.
    """
    times = (str(((time_ns or 0) + 500) // 1000) for time_ns in (span.start_ns, span.end_ns))
    return derive_id(type(span.detail).__name__, *times)


class CallFingerprints(NamedTuple):
    """Digests of a trace's model calls, which find a call that was recorded in two traces.

    LangChain's instrumentation never makes its spans current. Unless the application has a span of
    its own open, each span of the model client's instrumentation is then a whole trace, which
    duplicates a call in LangChain's. LangSmith's SDK makes a run current, but exports it under
    other ids. The client's spans then share a trace, in which their parents never arrive.
    An export of LangSmith's runs likewise duplicates the spans that its SDK sent for them.
    """

    claimed: frozenset[str] = frozenset()
    """Those of the calls that LangChain or LangSmith recorded in this trace."""
    lone: frozenset[str] = frozenset()
    """Those of an export or of only such calls, a duplicate if another trace claims one."""


def fingerprint_calls(spans: Collection[NormalizedSpan]) -> CallFingerprints:
    """Return the fingerprints of the trace that has these spans."""
    claimed = [span for span in spans if span.dialect in (LANGCHAIN.name, LANGSMITH.name)]
    if claimed:
        surest = frozenset(filter(None, (next(_fingerprints(s), None) for s in claimed)))
        timed = [span for span in claimed if span.detail and span.start_ns and span.end_ns]
        if sent := frozenset(_timing(span) for span in timed if _is_sent_run(span)):
            return CallFingerprints(surest | sent)
        exported = (span for span in timed if span.scope == LANGSMITH_EXPORT)
        return CallFingerprints(surest, frozenset(map(_timing, exported)))
    if len(spans) == 1:
        [span] = spans
        if span.parent_id is None and span.run_span is None:
            return CallFingerprints(lone=frozenset(_fingerprints(span)))
    calls = [span for span in spans if span.detail]
    may_repeat = all(map(_is_under_a_langsmith_run, calls))
    if may_repeat and {call.parent_id for call in calls}.isdisjoint(s.span_id for s in spans):
        return CallFingerprints(lone=frozenset(f for s in calls for f in _fingerprints(s)))
    return CallFingerprints()


def _is_under_a_langsmith_run(span: NormalizedSpan) -> bool:
    """Return whether a model call's parent id may be the first half of a UUID, as a run's is."""
    is_call = isinstance(span.detail, (ModelSpan, SideCallSpan)) and span.run_span is None
    return is_call and (span.parent_id or "")[12:13] in ("4", "7")


def index_keys(side: str, fingerprints: Iterable[str]) -> list[str]:
    """Return the index's keys for these fingerprints. `side` is "claimed" or "lone"."""
    return [f"{side} {fingerprint}" for fingerprint in sorted(fingerprints)]


def _drop_duplicate_tools(spans: list[NormalizedSpan]) -> list[NormalizedSpan]:
    """Drop another source's span of a tool call that our own SDK timed at the same moment."""
    sdk_spans: dict[str, deque[NormalizedSpan]] = defaultdict(deque)
    other_spans = []
    for span in spans:
        if isinstance(span.detail, ToolSpan):
            if span.is_own_sdk:
                sdk_spans[span.detail.tool].append(span)
            else:
                other_spans.append((span.detail.tool, span))
    duplicates = set()
    for tool, span in other_spans:
        waiting = sdk_spans[tool]
        while waiting and (waiting[0].end_ns or 0) < (span.start_ns or 0):
            waiting.popleft()
        if waiting and (waiting[0].start_ns or 0) <= (span.end_ns or 0):
            waiting.popleft()
            duplicates.add(span.span_id)
    return [span for span in spans if span.span_id not in duplicates] if duplicates else spans


def _is_same_call(outer: NormalizedSpan, inner: NormalizedSpan) -> bool:
    """Return whether two nested spans of one kind record the same call."""
    if isinstance(outer.detail, ToolSpan) and isinstance(inner.detail, ToolSpan):
        same_source = outer.source == inner.source  # then the tool really did call itself
        return outer.detail.tool == inner.detail.tool and not same_source
    return isinstance(inner.detail, (ModelSpan, SideCallSpan))


def _merge_nested(
    top: NormalizedSpan, inner: dict[str, list[NormalizedSpan]]
) -> list[NormalizedSpan]:
    """Return one span for each call at or below `top`.

    The innermost spans are nearest to the wire. A span around several only adds them up.
    """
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


def _merge_overlapping(spans: Sequence[NormalizedSpan]) -> list[NormalizedSpan]:
    """Merge the model calls that two sources timed at once, with the same outcome."""
    kept: list[NormalizedSpan] = []
    unpaired: list[int] = []
    for span in spans:
        if not isinstance(span.detail, ModelSpan):
            kept.append(span)
            continue
        match = next(
            (
                index
                for index in unpaired[-_MAX_LOOK_BACK:]
                if _overlap_as_one_call(kept[index], span)
            ),
            None,
        )
        if match is None:
            unpaired.append(len(kept))
            kept.append(span)
        else:
            kept[match] = _merge_overlapping_pair(kept[match], span)
            unpaired.remove(match)
    return kept


def _overlap_as_one_call(earlier: NormalizedSpan, later: NormalizedSpan) -> bool:
    if earlier.source == later.source:
        return False
    first, second = earlier.detail, later.detail
    if not isinstance(first, ModelSpan) or not isinstance(second, ModelSpan):
        return False
    if earlier.end_ns is not None and (later.start_ns or 0) >= earlier.end_ns:
        return False
    if first.tokens and second.tokens:
        return first.tokens == second.tokens
    if first.decision is None or second.decision is None:
        return False
    # A stream may lack its usage, and one record of it the ids of its tool calls.
    keys = zip(_reply_keys(first.decision), _reply_keys(second.decision), strict=True)
    return next(one == other for one, other in keys if one and other)


def _reply_keys(reply: Message) -> Iterator[tuple[object, ...] | None]:
    """Yield what tells a reply from others: first its calls' ids, if known, and then the calls."""
    ids = [request.id for request in reply.requests]
    yield (reply.text, *ids) if all(ids) else None
    calls = ((call.name, canonical_arguments(call.name, call.arguments)) for call in reply.requests)
    yield reply.text, *calls


def _merge_overlapping_pair(earlier: NormalizedSpan, later: NormalizedSpan) -> NormalizedSpan:
    """Merge the client's span, which is later, into the framework's position under the agent."""
    merged = _merge(later, earlier)
    if merged.run_span:
        return merged
    return merged._replace(span_id=earlier.span_id, parent_id=earlier.parent_id)


def _merge(preferred: NormalizedSpan, other: NormalizedSpan) -> NormalizedSpan:
    """Return `preferred` with its gaps filled from `other`.

    Our SDK's span is preferred in any case, since it names its run and step.
    """
    if other.run_span and not preferred.run_span:
        preferred, other = other, preferred
    detail, other_detail = preferred.detail, other.detail
    if isinstance(detail, ModelSpan) and isinstance(other_detail, ModelSpan):
        if _billing_rank(other_detail) > _billing_rank(detail):
            detail = detail._replace(usage=other_detail.usage, cost_usd=other_detail.cost_usd)
        if detail.context is None:
            detail = detail._replace(
                context=other_detail.context, prompt=other_detail.prompt or detail.prompt
            )
        blank = [name for name in _MERGED_SINGLY if getattr(detail, name) is None]
        detail = detail._replace(**{name: getattr(other_detail, name) for name in blank})
    elif (
        isinstance(detail, ToolSpan)
        and isinstance(other_detail, ToolSpan)
        and not preferred.run_span
    ):
        detail = ToolSpan._make(
            fallback if value is None else value
            for value, fallback in zip(detail, other_detail, strict=True)
        )
    return preferred._replace(
        detail=detail,
        agent=preferred.agent or other.agent,
        conversation=preferred.conversation or other.conversation,
    )


def _billing_rank(call: ModelSpan) -> tuple[int, ...]:
    """Return how much a span says of its call's bill, of which each source omits something."""
    if (usage := call.usage) is None:
        return ()
    terms = usage.service_tier, usage.speed, usage.inference_geo, usage.details, usage.side_calls
    return usage.is_complete, usage.stated_usd is not None, sum(map(bool, terms))


def _fingerprints(span: NormalizedSpan) -> Iterator[str]:
    """Yield a call's fingerprints, the surest first. LangChain keeps no id of a streamed reply."""
    detail = span.detail
    if not isinstance(detail, ModelSpan):
        return
    if detail.response_id:
        yield derive_id(span.service, repr(detail.tokens), detail.response_id)
    for key in filter(None, _reply_keys(detail.decision)) if detail.decision else ():
        yield derive_id(span.service, repr(detail.tokens), repr(key))
