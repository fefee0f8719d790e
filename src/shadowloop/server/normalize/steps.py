"""Assigning spans to runs, and building each run's steps and tool calls."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shadowloop.records.messages import ToolRequest, ToolResult, Usage
from shadowloop.records.runs import Origin, Run, Step, ToolCall, seconds_between
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.normalize.duplicates import join_fragments, merge_duplicates
from shadowloop.server.normalize.spans import (
    AgentSpan,
    ModelSpan,
    NormalizedSpan,
    StepSpan,
    ToolSpan,
)

_MAX_LOOK_BACK = 256
"""How many calls with one id, or with none, are searched for a match."""

_StepAndTool = tuple[int | None, str]


@dataclass
class RunSpans:
    """The spans that belong to one run."""

    key: str
    root: NormalizedSpan | None = None
    """The agent's span, if it has arrived."""
    above: NormalizedSpan | None = None
    """The request or the agent around the root, which may be what names the conversation."""
    parent_key: str | None = None
    members: list[NormalizedSpan] = field(default_factory=list)
    """The spans of its steps, model calls and tools, in order of their start."""
    tops: dict[str, NormalizedSpan] = field(default_factory=dict)
    """For a run without a root, the highest spans that have arrived."""


class _SpanTree:
    """Finds the ancestors of a trace's spans. It tolerates missing parents and cycles."""

    def __init__(self, spans: Mapping[str, NormalizedSpan]) -> None:
        self._spans = spans
        self._above: dict[str, NormalizedSpan] = {}
        self._owners: dict[str, str | None] = {}

    def above(self, span: NormalizedSpan) -> NormalizedSpan:
        """Return the nearest ancestor that a dialect knows, or else the top of the chain."""
        passed: dict[str, None] = {}
        current = span
        while current.span_id not in self._above:
            passed[current.span_id] = None
            parent = self._spans.get(current.parent_id or "")
            if parent is None or parent.span_id in passed:
                break
            current = parent
            if parent.detail is not None:
                break
        else:
            current = self._above[current.span_id]
        self._above.update(dict.fromkeys(passed, current))
        return current

    def parent(self, span: NormalizedSpan) -> NormalizedSpan | None:
        """Return the nearest ancestor that a dialect knows, or None."""
        direct = self._spans.get(span.parent_id or "")
        above = direct if direct and direct.detail is not None else self.above(span)
        return above if above is not span and above.detail is not None else None

    def owner(self, span: NormalizedSpan) -> str | None:
        """Return the id of the agent span that `span` is, or lies under."""
        if span.run_span and not isinstance(span.detail, AgentSpan):
            return span.run_span
        passed: dict[str, None] = {}
        owner = None
        current: NormalizedSpan | None = span
        while current is not None and owner is None and current.span_id not in passed:
            if current.span_id in self._owners:
                owner = self._owners[current.span_id]
                break
            passed[current.span_id] = None
            owner = current.span_id if isinstance(current.detail, AgentSpan) else current.run_span
            current = self.parent(current)
        self._owners.update(dict.fromkeys(passed, owner))
        return owner


def group_by_run(spans: Mapping[str, NormalizedSpan]) -> list[RunSpans]:
    """Assign a trace's spans to runs. Calls under no agent span make one run of their service."""
    tree = _SpanTree(spans)
    known = sorted((span for span in spans.values() if span.detail), key=lambda span: span.order)
    for find_false in (_model_spans_around_agents, _duplicate_agent_spans, _idle_agent_spans):
        if false := {span.span_id: span._replace(detail=None) for span in find_false(known, tree)}:
            spans = {**spans, **false}
            tree = _SpanTree(spans)
            known = [span for span in known if span.span_id not in false]
    runs: dict[str, RunSpans] = {}
    calls = merge_duplicates(join_fragments(known), tree.parent)
    merged_away = {span.span_id for span in known} - {span.span_id for span in calls}
    for span in calls:
        owner, parent = tree.owner(span), tree.parent(span)
        if parent and parent.span_id in merged_away and isinstance(span.detail, ToolSpan):
            # Our tool inside a framework's own record of it belongs to the framework's agent.
            owner, parent = tree.owner(parent) or owner, tree.parent(parent)
        key = owner or f"service {span.service}"
        run = runs.get(key) or runs.setdefault(key, RunSpans(key))
        if isinstance(span.detail, AgentSpan):
            run.root = span
            run.above = tree.above(span)
            run.parent_key = tree.owner(parent) if parent else None
            continue
        if parent and parent.span_id in merged_away and isinstance(parent.detail, ModelSpan):
            parent = tree.parent(parent)
        if parent and isinstance(parent.detail, StepSpan):
            span = span if span.step else span._replace(step=parent.step)
            parent = tree.parent(parent)  # a model call inside a tool opens its step there
        if parent and isinstance(parent.detail, ToolSpan):
            span = span._replace(in_tool=True)
        run.members.append(span)
    for span in known if any(key.startswith("service ") for key in runs) else ():
        run_of_service = runs.get(f"service {span.service}")
        if run_of_service and tree.owner(span) is None and tree.parent(span) is None:
            top = tree.above(span)
            run_of_service.tops[top.span_id] = top
    return list(runs.values())


def build_steps(
    members: Sequence[NormalizedSpan], *, stopped: bool
) -> tuple[tuple[Step, ...], tuple[ToolCall, ...]]:
    """Return a run's steps and tool calls, given its spans in order of their start."""
    numbers: dict[int | str, int] = {}
    spans_of: dict[int, list[NormalizedSpan]] = defaultdict(list)
    matcher = ToolCallMatcher()
    for span in members:
        detail = span.detail
        number: int | None
        if isinstance(detail, ToolSpan) and span.step is None:
            number = len(numbers) or None
        else:
            number = numbers.setdefault(span.step or span.span_id, len(numbers) + 1)

        if isinstance(detail, ToolSpan):
            number = matcher.executed(number, span, detail)
        elif isinstance(detail, ModelSpan) and number is not None:
            for result in detail.context.results if detail.context else ():
                matcher.answered(result)
            for request in detail.decision.requests if detail.decision else ():
                matcher.requested(number, request)
            for result in detail.decision.results if detail.decision else ():
                matcher.answered(result)  # of a hosted tool, which the provider has run
        if number is not None:
            spans_of[number].append(span)
    steps = tuple(_step(number, spans) for number, spans in sorted(spans_of.items()))
    return steps, matcher.calls(stopped=stopped)


@dataclass(slots=True)
class _PartialCall:
    """A `ToolCall` whose request, execution and result are still being matched."""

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
    result_is_error_text: bool = False
    """Whether `result` is the span's error, to be replaced by what the model is shown."""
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
    """Matches a model's requests for tools with their executions and their results.

    Give it one run's events in the order in which they happened, and then ask for the `calls`.
    """

    def __init__(self) -> None:
        self._entries: list[_PartialCall] = []
        self._by_id: dict[str | None, list[_PartialCall]] = defaultdict(list)
        self._requests: dict[_StepAndTool, deque[_PartialCall]] = defaultdict(deque)
        self._by_arguments: dict[
            _StepAndTool, dict[str, deque[_PartialCall]]
        ] = {}  # made when needed

    def requested(self, step: int | None, request: ToolRequest, origin: Origin = "model") -> None:
        """Record that the model, or else the agent's own code, asked for a call."""
        entry = self._enter(_PartialCall(step, request.name, request.arguments, request.id, origin))
        self._requests[step, entry.tool].append(entry)
        self._by_arguments.pop((step, entry.tool), None)

    def executed(self, step: int | None, span: NormalizedSpan, detail: ToolSpan) -> int | None:
        """Record a tool's span, and return its step: `step`, unless its id says otherwise."""
        is_helper = span.in_tool and detail.call_id is None
        entry = None if is_helper else self._request_for(step, detail)
        if entry is None:
            origin: Origin = "tool" if span.in_tool else "application"
            entry = self._enter(
                _PartialCall(step, detail.tool, detail.arguments, detail.call_id, origin)
            )
        failed = span.status in ("error", "tripped")
        entry.span = detail
        entry.paused = span.status == "paused"
        # Other people's status messages are often whole tracebacks.
        entry.result_is_error_text = failed and detail.result is None and span.run_span is None
        entry.result = span.error if failed and detail.result is None else detail.result
        entry.failed = failed if failed or entry.paused or span.status == "ok" else None
        entry.result_type = detail.result_type if failed or detail.result is not None else None
        entry.duration_s = seconds_between(span.start_ns, span.end_ns)
        entry.executed = span.status not in ("paused", "tripped")
        return entry.step

    def answered(self, result: ToolResult, duration_s: float | None = None) -> None:
        """Record a result that the model was shown.

        Ids can repeat, so it belongs to the nearest unanswered call with its id.
        """
        candidates = self._by_id[result.id] if result.id else self._entries
        entry = _nearest(candidates, lambda entry: not entry.is_answered)
        if entry is None:
            return
        entry.is_answered = True
        if entry.span is None:
            entry.failed, entry.executed, entry.duration_s = False, True, duration_s
        if entry.result is None or entry.result_is_error_text:
            entry.result = result.content
        if result.failed:
            entry.failed = True

    def calls(self, *, stopped: bool = False) -> tuple[ToolCall, ...]:
        """Return the calls. In a run that `stopped` early, one with no span or result never ran."""
        in_order = sorted(self._entries, key=lambda entry: entry.step or 0)
        return tuple([entry.call(stopped) for entry in in_order])

    def _enter(self, entry: _PartialCall) -> _PartialCall:
        self._entries.append(entry)
        self._by_id[entry.call_id].append(entry)
        return entry

    def _request_for(self, step: int | None, detail: ToolSpan) -> _PartialCall | None:
        def is_open(entry: _PartialCall) -> bool:
            return entry.span is None and entry.tool == detail.tool

        if detail.call_id and (entry := _nearest(self._by_id[detail.call_id], is_open)):
            return entry
        key = step, detail.tool
        first = _first_open(self._requests[key])
        if len(self._requests[key]) < 2 or detail.arguments is None:
            return first
        if key not in self._by_arguments:
            alike = self._by_arguments[key] = defaultdict(deque)
            for entry in self._requests[key]:
                alike[canonical_arguments(detail.tool, entry.arguments or "")].append(entry)
        wanted = canonical_arguments(detail.tool, detail.arguments)
        return _first_open(self._by_arguments[key][wanted]) or first


def time_range(spans: Iterable[NormalizedSpan]) -> tuple[int | None, int | None]:
    """Return the earliest start and the latest end of the spans."""
    first = last = None
    for span in spans:
        start, end = span.start_ns, span.end_ns
        if start and (first is None or start < first):
            first = start
        if end and (last is None or end > last):
            last = end
    return first, last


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


def total_usage(usages: Sequence[Usage]) -> Usage | None:
    """Return the sum of the token counts that are known."""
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


def _model_spans_around_agents(
    known: Sequence[NormalizedSpan], tree: _SpanTree
) -> Iterator[NormalizedSpan]:
    """Yield the spans that call themselves model calls, but hold a whole agent's run."""
    for span in known:
        outer = tree.parent(span) if isinstance(span.detail, AgentSpan) else None
        if (
            outer
            and isinstance(outer.detail, ModelSpan)
            and not outer.is_own_sdk
            and outer.detail.usage is None
        ):
            yield outer


def _duplicate_agent_spans(
    known: list[NormalizedSpan], tree: _SpanTree
) -> Iterator[NormalizedSpan]:
    """Yield the agent spans of other instrumentation that only record a run once more."""
    agents = [span for span in known if isinstance(span.detail, AgentSpan) and not span.is_own_sdk]
    if not agents:
        return
    children = defaultdict(list)
    for span in known:
        if parent := tree.parent(span):
            children[parent.span_id].append(span)
    within_attached: set[str] = set()
    for span in agents:
        parent, inside = tree.parent(span), children[span.span_id]
        if parent and (_is_attached(parent) or parent.span_id in within_attached):
            within_attached.add(span.span_id)
            yield span
        elif (inside and all(map(_is_attached, inside))) or _repeats(span, parent):
            yield span


def _idle_agent_spans(known: list[NormalizedSpan], tree: _SpanTree) -> Iterator[NormalizedSpan]:
    """Yield the spans that were guessed to be agents, but hold no call of a model or a tool.

    One that is a whole trace and failed is kept, since it may have failed before its first call.
    """
    agents = [span for span in known if isinstance(span.detail, AgentSpan)]
    guessed = [span for span in agents if getattr(span.detail, "is_guessed", False)]
    if not guessed:
        return
    parents = (tree.parent(span) for span in known if not isinstance(span.detail, AgentSpan))
    busy = {parent.span_id for parent in parents if parent}
    for span in guessed:
        failed_at_once = span.status != "ok" and span.parent_id is None and len(agents) == 1
        if span.span_id not in busy and not failed_at_once:
            yield span


def _is_attached(span: NormalizedSpan) -> bool:
    return isinstance(span.detail, AgentSpan) and span.detail.is_attached


def _repeats(span: NormalizedSpan, parent: NormalizedSpan | None) -> bool:
    if parent is None or not isinstance(parent.detail, AgentSpan):
        return False
    is_implied = isinstance(span.detail, AgentSpan) and span.detail.is_implied
    return is_implied or (span.agent == parent.agent and span.source != parent.source)


def _first_open(entries: deque[_PartialCall]) -> _PartialCall | None:
    """Return the first entry without a span.

    Those before it are dropped, so that a step with thousands of calls is gone through once.
    """
    while entries and entries[0].span is not None:
        entries.popleft()
    return entries[0] if entries else None


def _nearest(
    entries: list[_PartialCall], wanted: Callable[[_PartialCall], bool]
) -> _PartialCall | None:
    """Return the first wanted entry of the latest step that has one."""
    found = None
    for entry in entries[: -_MAX_LOOK_BACK - 1 : -1]:
        if found is not None and entry.step != found.step:
            break
        if wanted(entry):
            found = entry
    return found


def _step(number: int, spans: list[NormalizedSpan]) -> Step:
    """Build one step. If it holds several model calls, all are paid for and the last decides."""
    started_ns, ended_ns = time_range(spans)
    duration_s = seconds_between(started_ns, ended_ns)
    models = [(span, span.detail) for span in spans if isinstance(span.detail, ModelSpan)]
    if not models:
        return Step(number, spans[0].span_id, started_ns=started_ns, duration_s=duration_s)

    span, last = models[-1]
    reported = last.usage.input_tokens if last.usage else None
    estimated = last.context.estimated_tokens if last.context else None
    if len(models) == 1:
        usage, cost_usd = last.usage, last.cost_usd if last.usage else None
        model_s = seconds_between(span.start_ns, span.end_ns)
    else:
        metered = [detail for _, detail in models if detail.usage]
        usage = total_usage([detail.usage for detail in metered if detail.usage])
        cost_usd = known_total([detail.cost_usd for detail in metered])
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
        prompt_view=last.context.prompt_view if last.context else None,
    )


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
