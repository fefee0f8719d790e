"""Make one call of the spans that several instrumentations recorded for it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from shadowloop.assembly.observations import ModelSeen, Observation, SideCallSeen, ToolSeen

_SIDE_BY_SIDE = 16  # how many model calls back a twin is looked for


def once_each(
    known: Sequence[Observation], holder: Callable[[Observation], Observation | None]
) -> list[Observation]:
    """`known` is in order of start. `holder` gives a span's nearest ancestor among them."""
    inner: dict[str, list[Observation]] = defaultdict(list)
    outermost = []
    for span in known:
        outer = holder(span)
        if outer is not None and _is_same_kind(outer, span):
            inner[outer.span_id].append(span)
        else:
            outermost.append(span)
    calls = [call for span in outermost for call in _calls_within(span, inner)] if inner else known
    return _without_twins(sorted(calls, key=lambda span: span.order))


def _is_same_kind(outer: Observation, inner: Observation) -> bool:
    if isinstance(outer.seen, ToolSeen) and isinstance(inner.seen, ToolSeen):
        same_source = _source(outer) == _source(inner)  # then the tool really did call itself
        return outer.seen.tool == inner.seen.tool and not same_source
    return type(outer.seen) is type(inner.seen) and isinstance(
        inner.seen, (ModelSeen, SideCallSeen)
    )


def _calls_within(top: Observation, inner: dict[str, list[Observation]]) -> list[Observation]:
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


def _without_twins(spans: list[Observation]) -> list[Observation]:
    """Two sources that time overlapping calls with the same usage have recorded one call."""
    kept: list[Observation] = []
    unpaired: list[int] = []
    for span in spans:
        if not isinstance(span.seen, ModelSeen):
            kept.append(span)
            continue
        twin = next(
            (index for index in unpaired[-_SIDE_BY_SIDE:] if _are_twins(kept[index], span)), None
        )
        if twin is None:
            unpaired.append(len(kept))
            kept.append(span)
        else:
            kept[twin] = _merge(span, kept[twin])
            unpaired.remove(twin)
    return kept


def _are_twins(earlier: Observation, later: Observation) -> bool:
    if _source(earlier) == _source(later) or (later.start_ns or 0) >= (earlier.end_ns or 0):
        return False
    return _tokens(earlier) is not None and _tokens(earlier) == _tokens(later)


def _source(span: Observation) -> tuple[str, str | None]:
    """Some back ends, such as Tempo, give every span of a service one scope."""
    return span.scope, span.dialect


def _tokens(span: Observation) -> tuple[int | None, int | None] | None:
    usage = span.seen.usage if isinstance(span.seen, ModelSeen) else None
    return (usage.input_tokens, usage.output_tokens) if usage else None


def _merge(preferred: Observation, other: Observation) -> Observation:
    """Our SDK's span leads in any case, since it names its run and step. The other fills gaps."""
    if other.run_span and not preferred.run_span:
        preferred, other = other, preferred
    seen, said = preferred.seen, other.seen
    if isinstance(seen, ModelSeen) and isinstance(said, ModelSeen):
        if seen.usage is None:
            seen = seen._replace(usage=said.usage, cost_usd=said.cost_usd)
        if seen.context is None:
            seen = seen._replace(context=said.context, prompt=said.prompt or seen.prompt)
        seen = seen._replace(
            decision=seen.decision or said.decision,
            finish_reason=seen.finish_reason or said.finish_reason,
        )
    return preferred._replace(
        seen=seen,
        agent=preferred.agent or other.agent,
        conversation=preferred.conversation or other.conversation,
    )
