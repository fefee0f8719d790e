"""Assigning spans to runs, and building each run's steps and tool calls."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shadowloop.records.messages import ToolRequest, ToolResult, Usage
from shadowloop.records.runs import Origin, Run, Step, ToolCall, seconds_between
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.normalize.duplicates import once_each
from shadowloop.server.normalize.spans import (
    AgentSpan,
    ModelSpan,
    NormalizedSpan,
    StepSpan,
    ToolSpan,
)


@dataclass
class RunSpans:
    """`root` is the agent span. Without one, `tops` are the highest spans that have arrived.

    `above` is the request or agent around the root, which may be what names the conversation.
    """

    key: str
    root: NormalizedSpan | None = None
    above: NormalizedSpan | None = None
    parent_key: str | None = None
    members: list[NormalizedSpan] = field(default_factory=list)
    tops: dict[str, NormalizedSpan] = field(default_factory=dict)


class _Tree:
    def __init__(self, spans: Mapping[str, NormalizedSpan]) -> None:
        self._spans = spans
        self._above: dict[str, NormalizedSpan] = {}
        self._owners: dict[str, str | None] = {}

    def above(self, span: NormalizedSpan) -> NormalizedSpan:
        """The nearest ancestor that a dialect knows, or else the highest span of the chain."""
        passed: dict[str, None] = {}
        current = span
        while current.span_id not in self._above:
            passed[current.span_id] = None
            parent = self._spans.get(current.parent_id or "")
            if parent is None or parent.span_id in passed:
                break
            current = parent
            if parent.seen is not None:
                break
        else:
            current = self._above[current.span_id]
        self._above.update(dict.fromkeys(passed, current))
        return current

    def holder(self, span: NormalizedSpan) -> NormalizedSpan | None:
        parent = self._spans.get(span.parent_id or "")
        above = parent if parent and parent.seen is not None else self.above(span)
        return above if above is not span and above.seen is not None else None

    def owner(self, span: NormalizedSpan) -> str | None:
        """The id of the agent span that `span` is, or lies under."""
        if span.run_span and not isinstance(span.seen, AgentSpan):
            return span.run_span
        passed: dict[str, None] = {}
        owner = None
        current: NormalizedSpan | None = span
        while current is not None and owner is None and current.span_id not in passed:
            if current.span_id in self._owners:
                owner = self._owners[current.span_id]
                break
            passed[current.span_id] = None
            owner = current.span_id if isinstance(current.seen, AgentSpan) else current.run_span
            current = self.holder(current)
        self._owners.update(dict.fromkeys(passed, owner))
        return owner


def _second_records(known: list[NormalizedSpan], tree: _Tree) -> Iterator[NormalizedSpan]:
    """Other people's agent spans that record a run once more, and are no runs of their own."""
    agents = [span for span in known if isinstance(span.seen, AgentSpan) and not span.is_ours]
    if not agents:
        return
    held = defaultdict(list)
    for span in known:
        if holder := tree.holder(span):
            held[holder.span_id].append(span)
    within_attached: set[str] = set()
    for span in agents:
        holder, inside = tree.holder(span), held[span.span_id]
        if holder and (_is_attached(holder) or holder.span_id in within_attached):
            within_attached.add(span.span_id)
            yield span
        elif (inside and all(map(_is_attached, inside))) or _repeats(span, holder):
            yield span


def _is_attached(span: NormalizedSpan) -> bool:
    return isinstance(span.seen, AgentSpan) and span.seen.is_attached


def _repeats(span: NormalizedSpan, holder: NormalizedSpan | None) -> bool:
    if holder is None or not isinstance(holder.seen, AgentSpan):
        return False
    is_implied = isinstance(span.seen, AgentSpan) and span.seen.is_implied
    return is_implied or (span.agent == holder.agent and span.source != holder.source)


def group_by_run(spans: Mapping[str, NormalizedSpan]) -> list[RunSpans]:
    """Calls with no agent span above them make one run of their service."""
    tree = _Tree(spans)
    known = sorted((span for span in spans.values() if span.seen), key=lambda span: span.order)
    if repeats := {span.span_id: span._replace(seen=None) for span in _second_records(known, tree)}:
        tree = _Tree({**spans, **repeats})
        known = [span for span in known if span.span_id not in repeats]
    runs: dict[str, RunSpans] = {}
    calls = once_each(known, tree.holder)
    merged_away = {span.span_id for span in known} - {span.span_id for span in calls}
    for span in calls:
        owner, holder = tree.owner(span), tree.holder(span)
        if holder and holder.span_id in merged_away and isinstance(span.seen, ToolSpan):
            # Our tool inside a framework's own record of it belongs to the framework's agent.
            owner, holder = tree.owner(holder) or owner, tree.holder(holder)
        key = owner or f"service {span.service}"
        run = runs.get(key) or runs.setdefault(key, RunSpans(key))
        if isinstance(span.seen, AgentSpan):
            run.root = span
            run.above = tree.above(span)
            run.parent_key = tree.owner(holder) if holder else None
            continue
        if holder and holder.span_id in merged_away and isinstance(holder.seen, ModelSpan):
            holder = tree.holder(holder)
        if holder and isinstance(holder.seen, StepSpan):
            span = span if span.step else span._replace(step=holder.step)
            holder = tree.holder(holder)  # a model call inside a tool opens its step there
        if holder and isinstance(holder.seen, ToolSpan):
            span = span._replace(in_tool=True)
        run.members.append(span)
    for span in known if any(key.startswith("service ") for key in runs) else ():
        run_of_service = runs.get(f"service {span.service}")
        if run_of_service and tree.owner(span) is None and tree.holder(span) is None:
            top = tree.above(span)
            run_of_service.tops[top.span_id] = top
    return list(runs.values())


_FURTHEST_BACK = 256  # calls with one id, or with none

_StepAndTool = tuple[int | None, str]


@dataclass(slots=True)
class _Entry:
    """A `ToolCall` in the making."""

    step: int | None
    tool: str
    arguments: str | None
    call_id: str | None
    origin: Origin = "model"
    result: str | None = None
    failed: bool | None = None
    duration_s: float | None = None
    executed: bool | None = None
    paused: bool = False
    span: ToolSpan | None = None
    has_stand_in: bool = False  # for its result, until the model is shown one
    is_answered: bool = False
    result_type: str | None = None

    def call(self, stopped: bool) -> ToolCall:
        return ToolCall(
            step=self.step,
            tool=self.tool,
            arguments=self.arguments,
            result=self.result,
            failed=self.failed,
            effect=self.span.effect if self.span else None,
            duration_s=self.duration_s,
            executed=bool(self.executed) if stopped else self.executed,
            origin=self.origin,
            call_id=self.call_id,
            paused=self.paused,
            result_type=self.result_type,
            fault=self.span.fault if self.span else None,
        )


class ToolCallMatcher:
    """Give it one run's events in the order in which they happened."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._by_id: dict[str | None, list[_Entry]] = defaultdict(list)
        self._requests: dict[_StepAndTool, deque[_Entry]] = defaultdict(deque)
        self._by_arguments: dict[_StepAndTool, dict[str, deque[_Entry]]] = {}  # made when needed

    def requested(self, step: int, request: ToolRequest) -> None:
        entry = self._enter(_Entry(step, request.name, request.arguments, request.id))
        self._requests[step, entry.tool].append(entry)
        self._by_arguments.pop((step, entry.tool), None)

    def executed(self, step: int | None, span: NormalizedSpan, seen: ToolSpan) -> int | None:
        """Returns the step that asked for the call: `step`, unless its id says otherwise."""
        is_helper = span.in_tool and seen.call_id is None
        entry = None if is_helper else self._request_for(step, seen)
        if entry is None:
            origin: Origin = "tool" if span.in_tool else "application"
            entry = self._enter(_Entry(step, seen.tool, seen.arguments, seen.call_id, origin))
        failed = span.status in ("error", "tripped")
        entry.span = seen
        entry.paused = span.status == "paused"
        # Other people's status messages are often whole tracebacks.
        entry.has_stand_in = failed and seen.result is None and span.run_span is None
        entry.result = span.error if failed and seen.result is None else seen.result
        entry.failed = failed if failed or entry.paused or span.status == "ok" else None
        entry.result_type = seen.result_type if failed or seen.result is not None else None
        entry.duration_s = seconds_between(span.start_ns, span.end_ns)
        entry.executed = span.status not in ("paused", "tripped")
        return entry.step

    def answered(self, result: ToolResult, duration_s: float | None = None) -> None:
        """Ids can repeat, so a result belongs to the nearest unanswered call with its id."""
        candidates = self._by_id[result.id] if result.id else self._entries
        entry = _nearest(candidates, lambda entry: not entry.is_answered)
        if entry is None:
            return
        entry.is_answered = True
        if entry.span is None:
            entry.failed, entry.executed, entry.duration_s = False, True, duration_s
        if entry.result is None or entry.has_stand_in:
            entry.result = result.content
        if result.failed:
            entry.failed = True

    def calls(self, *, stopped: bool = False) -> tuple[ToolCall, ...]:
        """In a run that `stopped` early, a call with no span and no result never ran."""
        in_order = sorted(self._entries, key=lambda entry: entry.step or 0)
        return tuple([entry.call(stopped) for entry in in_order])

    def _enter(self, entry: _Entry) -> _Entry:
        self._entries.append(entry)
        self._by_id[entry.call_id].append(entry)
        return entry

    def _request_for(self, step: int | None, seen: ToolSpan) -> _Entry | None:
        def is_open(entry: _Entry) -> bool:
            return entry.span is None and entry.tool == seen.tool

        if seen.call_id and (entry := _nearest(self._by_id[seen.call_id], is_open)):
            return entry
        key = step, seen.tool
        first = _first_open(self._requests[key])
        if len(self._requests[key]) < 2 or seen.arguments is None:
            return first
        if key not in self._by_arguments:
            alike = self._by_arguments[key] = defaultdict(deque)
            for entry in self._requests[key]:
                alike[canonical_arguments(seen.tool, entry.arguments or "")].append(entry)
        wanted = canonical_arguments(seen.tool, seen.arguments)
        return _first_open(self._by_arguments[key][wanted]) or first


def _first_open(entries: deque[_Entry]) -> _Entry | None:
    """Those before it are dropped, so that a step with thousands of calls is gone through once."""
    while entries and entries[0].span is not None:
        entries.popleft()
    return entries[0] if entries else None


def _nearest(entries: list[_Entry], wanted: Callable[[_Entry], bool]) -> _Entry | None:
    """The first wanted entry of the latest step that has one."""
    found = None
    for entry in entries[: -_FURTHEST_BACK - 1 : -1]:
        if found is not None and entry.step != found.step:
            break
        if wanted(entry):
            found = entry
    return found


def build_steps(
    members: Sequence[NormalizedSpan], *, stopped: bool
) -> tuple[tuple[Step, ...], tuple[ToolCall, ...]]:
    """`members` are in order of their start."""
    numbers: dict[int | str, int] = {}
    spans_of: dict[int, list[NormalizedSpan]] = defaultdict(list)
    ledger = ToolCallMatcher()
    for span in members:
        seen = span.seen
        number: int | None
        if isinstance(seen, ToolSpan) and span.step is None:
            number = len(numbers) or None
        else:
            number = numbers.setdefault(span.step or span.span_id, len(numbers) + 1)

        if isinstance(seen, ToolSpan):
            number = ledger.executed(number, span, seen)
        elif isinstance(seen, ModelSpan) and number is not None:
            for result in seen.context.results if seen.context else ():
                ledger.answered(result)
            for request in seen.decision.requests if seen.decision else ():
                ledger.requested(number, request)
            for result in seen.decision.results if seen.decision else ():
                ledger.answered(result)  # of a hosted tool, which the provider has run
        if number is not None:
            spans_of[number].append(span)
    steps = tuple(_step(number, spans) for number, spans in sorted(spans_of.items()))
    return steps, ledger.calls(stopped=stopped)


def time_range(spans: Iterable[NormalizedSpan]) -> tuple[int | None, int | None]:
    first = last = None
    for span in spans:
        start, end = span.start_ns, span.end_ns
        if start and (first is None or start < first):
            first = start
        if end and (last is None or end > last):
            last = end
    return first, last


def _step(number: int, spans: list[NormalizedSpan]) -> Step:
    """A step drawn by hand may hold several model calls. All are paid for; the last decides."""
    started_ns, ended_ns = time_range(spans)
    duration_s = seconds_between(started_ns, ended_ns)
    models = [(span, span.seen) for span in spans if isinstance(span.seen, ModelSpan)]
    if not models:
        return Step(number, spans[0].span_id, started_ns=started_ns, duration_s=duration_s)

    span, last = models[-1]
    reported = last.usage.input_tokens if last.usage else None
    estimated = last.context.estimated_tokens if last.context else None
    if len(models) == 1:
        usage, cost_usd = last.usage, last.cost_usd if last.usage else None
        model_s = seconds_between(span.start_ns, span.end_ns)
    else:
        metered = [seen for _, seen in models if seen.usage]
        usage = total_usage([seen.usage for seen in metered if seen.usage])
        cost_usd = known_total([seen.cost_usd for seen in metered])
        model_s = seconds_between(*time_range(span for span, _ in models))
    cut_short = span.status == "error" or (span.status != "ok" and last.finish_reason is None)
    return Step(
        number=number,
        step_id=span.span_id,
        turn=last.context.user_messages if last.context else None,
        model=last.model,
        started_ns=started_ns,
        duration_s=duration_s,
        model_s=model_s,
        first_chunk_s=last.first_chunk_s,
        usage=usage,
        context_tokens=estimated if reported is None else reported,
        tokens_estimated=reported is None and estimated is not None,
        offers_tools=last.context is not None and last.context.offers_tools,
        in_tool=span.in_tool,
        finish_reason=last.finish_reason,
        cost_usd=cost_usd,
        error=span.error if cut_short else None,
        decision=last.decision,
        prompt=last.prompt,
        node=last.node,
        link=last.link,
        shown=last.context.shown if last.context else None,
    )


def known_total(parts: Sequence[float | None]) -> float | None:
    """Return the sum, which is unknown if any part is: a step with no price is not free."""
    return sum(filter(None, parts), 0.0) if parts and None not in parts else None


def run_cost(run: Run) -> float | None:
    """Return the cost of the run's model calls, and of side calls such as embeddings."""
    return known_total([*(step.cost_usd for step in _billed_steps(run)), *run.side_costs_usd])


def run_tokens(run: Run) -> tuple[int | None, int | None]:
    """Return the run's input and output tokens. Each is unknown if it is for any model call."""
    usages = [step.usage or Usage() for step in _billed_steps(run)]
    inputs = known_total([usage.input_tokens for usage in usages])
    outputs = known_total([usage.output_tokens for usage in usages])
    return None if inputs is None else int(inputs), None if outputs is None else int(outputs)


def _billed_steps(run: Run) -> list[Step]:
    """Return the steps that report usage, and those in which a model answered without it.

    A greeting that has no usage is taken to be a fixed text.
    """
    return [
        step
        for step in run.steps
        if step.usage
        or (step.turn != 0 and step.error is None and (step.decision or step.finish_reason))
    ]


def total_usage(usages: Sequence[Usage]) -> Usage | None:
    if len(usages) < 2:
        return usages[0] if usages else None
    inputs = [usage.input_tokens for usage in usages if usage.input_tokens is not None]
    outputs = [usage.output_tokens for usage in usages if usage.output_tokens is not None]
    reasoning = [usage.reasoning_tokens for usage in usages if usage.reasoning_tokens is not None]
    return Usage(
        reasoning_tokens=sum(reasoning) if reasoning else None,
        input_tokens=sum(inputs) if inputs else None,
        output_tokens=sum(outputs) if outputs else None,
        cache_read_tokens=sum(usage.cache_read_tokens for usage in usages),
        cache_write_tokens=sum(usage.cache_write_tokens for usage in usages),
    )
