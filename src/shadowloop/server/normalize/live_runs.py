"""Building the runs of a trace from its spans."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shadowloop.records.attributes import SHADOW_TRACES
from shadowloop.records.base import derive_id
from shadowloop.records.messages import Prompt, estimate_text_tokens, estimate_tokens
from shadowloop.records.runs import Arrival, LogEvent, Run, Status, Step, ToolCall
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.normalize.dialects.genai_content import HISTORY_UNKNOWN
from shadowloop.server.normalize.dialects.traced import TEXT_ONLY
from shadowloop.server.normalize.duplicates import without_exported_copies
from shadowloop.server.normalize.spans import (
    AgentSpan,
    ModelSpan,
    NormalizedSpan,
    SideCallSpan,
    SpanEvent,
    ToolSpan,
)
from shadowloop.server.normalize.steps import RunSpans, build_steps, group_by_run, time_range

# How far a provider's count may lie above our estimate of the same text.
_ESTIMATE_FACTOR = 1.5
_FRAMING_TOKENS = 64

_EMPTY_AGENT_SPAN = AgentSpan()
# A wrong time zone puts a clock at most this far out. Older spans are history that is sent again.
_MAX_LAG_NS = 26 * 3600 * 10**9


def build_runs(trace_id: str, spans: Mapping[str, NormalizedSpan]) -> list[Run]:
    """Return the runs of a trace, given its spans by id. Sub-agents have runs of their own."""
    if trace_id.startswith(SHADOW_TRACES):
        return []
    runs: dict[str, Run] = {}
    for group in group_by_run(without_exported_copies(spans)):
        if group.root is None and all(
            isinstance(span.detail, SideCallSpan) for span in group.members
        ):
            continue  # an indexing job, say, and no agent
        run = _run(trace_id, group)
        if parent := runs.get(run.parent_run_id or ""):
            run = replace(
                run,
                root_run_id=parent.root_run_id or parent.run_id,
                conversation_id=run.conversation_id or parent.conversation_id,
                case=run.case or parent.case,
                labels={**parent.labels, **run.labels},
            )
        runs[run.run_id] = run
    return list(runs.values())


def join_resumed(runs: Iterable[Run]) -> dict[str, tuple[ToolCall, ...]]:
    """Join each paused tool call to its later execution, and return the changed runs' calls.

    A call stays with the step that asked for it. A release may come between the pause and the
    approval, so versions are not told apart.
    """
    conversations: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        conversations[run.agent, run.conversation_id or run.trace_id].append(run)
    joined: dict[str, tuple[ToolCall, ...]] = {}
    for turns in conversations.values():
        if not all(call.executed for run in turns for call in run.calls):
            turns.sort(key=lambda run: (run.started_ns or 0, run.run_id))
            joined.update(_join(turns))
    return joined


def with_logged(runs: Sequence[Run], records: Collection[SpanEvent]) -> list[Run]:
    """Return the runs, each with the logs of personal data that were written during it.

    A log that was written outside all the runs, as by a web handler, goes to the first.
    """
    logged: dict[str, list[LogEvent]] = {run.run_id: [] for run in runs}
    for record in sorted(records, key=lambda entry: entry.time_ns) if runs else ():
        at_ns, values = record.time_ns, record.values
        under_way = (
            run for run in runs if (run.started_ns or 0) <= at_ns <= (run.ended_ns or at_ns)
        )
        run = max(under_way, key=lambda run: run.started_ns or 0, default=runs[0])
        step = max(
            (entry.number for entry in run.steps if (entry.started_ns or 0) <= at_ns), default=1
        )
        location = ":".join(str(values[key]) for key in sorted(values) if key.startswith("code."))
        kinds = tuple(str(values.get("kinds")).split())
        logged[run.run_id].append(LogEvent(step, kinds, location or None))
    return [replace(run, logged=tuple(logged[run.run_id])) for run in runs]


def with_whole_prompts(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Return the steps, with no gap in the prompts that are shown to be whole.

    Some spans of the Responses API do not say whether the provider kept part of the history. A
    client either sends the history again or leaves it on the server. So a prompt is whole when it
    repeats the model's earlier replies, and its text accounts for the tokens that were billed. A
    prompt that holds no reply yet is whole if a later whole one begins with it.

    A bare text is the whole prompt if it accounts for the tokens.
    """
    resolved = []
    later: Prompt | None = None
    for step in reversed(steps):
        prompt = step.prompt
        if prompt and prompt.gap == HISTORY_UNKNOWN and _is_whole(step, prompt, later):
            later = replace(prompt, gap=None)
            step = replace(step, prompt=later)
        elif prompt and prompt.gap == TEXT_ONLY and accounts_for_its_tokens(step, prompt):
            step = replace(step, prompt=replace(prompt, gap=None))
        resolved.append(step)
    return tuple(reversed(resolved))


def accounts_for_its_tokens(step: Step, prompt: Prompt) -> bool:
    """Return whether the prompt's text is long enough to explain the billed input tokens."""
    billed = step.usage.input_tokens if step.usage else None
    estimated = estimate_tokens(prompt.messages) + estimate_text_tokens(prompt.tools)
    return billed is not None and billed <= estimated * _ESTIMATE_FACTOR + _FRAMING_TOKENS


class _PendingToolCall(NamedTuple):
    """A tool call that has not run yet, as when it waits for a person's approval."""

    run: Run
    position: int
    call: ToolCall


def _is_whole(step: Step, prompt: Prompt, later: Prompt | None) -> bool:
    if not accounts_for_its_tokens(step, prompt):
        return False
    if any(message.role == "assistant" for message in prompt.messages):
        return True
    return later is not None and later.messages[: len(prompt.messages)] == prompt.messages


def _join(turns: Sequence[Run]) -> Iterator[tuple[str, tuple[ToolCall, ...]]]:
    calls = {run.run_id: dict(enumerate(run.calls)) for run in turns}
    waiting: list[_PendingToolCall] = []
    for run in turns:
        for position, call in enumerate(run.calls):
            pending = _PendingToolCall(run, position, call)
            if call.origin != "model" and (first := _resumed_by(call, waiting)):
                waiting.remove(first)
                del calls[run.run_id][position]
                pending = first._replace(call=_with_outcome(first.call, call))
                calls[first.run.run_id][first.position] = pending.call
            if not pending.call.executed and not pending.call.failed:
                waiting.append(pending)
        if run.steps:  # the conversation has gone on without those of earlier runs
            waiting = [pending for pending in waiting if pending.run is run]
    for run in turns:
        if (joined := tuple(calls[run.run_id].values())) != run.calls:
            yield run.run_id, joined


def _resumed_by(call: ToolCall, waiting: Sequence[_PendingToolCall]) -> _PendingToolCall | None:
    return next((pending for pending in waiting if _is_same_call(pending, call)), None)


def _is_same_call(pending: _PendingToolCall, later: ToolCall) -> bool:
    """Return whether `later` is the execution of the pending call.

    Some frameworks pause before the tool has a span. Then the id is all that there is.
    """
    first = pending.call
    if first.tool != later.tool:
        return False
    if first.call_id and later.call_id:
        return first.call_id == later.call_id
    if not first.paused and pending.run.status != "paused":
        return False
    if first.arguments is None or later.arguments is None:
        return True
    asked, given = (canonical_arguments(first.tool, a) for a in (first.arguments, later.arguments))
    return asked == given


def _with_outcome(first: ToolCall, later: ToolCall) -> ToolCall:
    return replace(
        later,
        step=first.step,
        arguments=first.arguments or later.arguments,
        origin=first.origin,
        call_id=first.call_id,
    )


def _run(trace_id: str, group: RunSpans) -> Run:
    root = group.root
    outer = [root] if root else list(group.tops.values())
    spans = [*outer, *group.members]
    agent_span = root.detail if root and isinstance(root.detail, AgentSpan) else _EMPTY_AGENT_SPAN
    arrived = root is not None or (bool(outer) and all(top.is_entry for top in outer))
    status = _status(outer) if arrived else None

    side_calls = [span.detail for span in group.members if isinstance(span.detail, SideCallSpan)]
    loop_spans = [span for span in group.members if not isinstance(span.detail, SideCallSpan)]
    steps, calls = build_steps(loop_spans, stopped=status not in ("ok", None))
    if agent_span.tools:
        steps = tuple(_with_tools(agent_span.tools, step) for step in steps)
    if status == "ok" and not outer[0].is_own_sdk and any(call.paused for call in calls):
        status = "paused"  # frameworks return as usual, with the question for the person
    if any(step.prompt and step.prompt.gap for step in steps):
        steps = with_whole_prompts(steps)
    started_ns, ended_ns = time_range([root] if root else spans)
    contexts = (span.detail.context for span in group.members if isinstance(span.detail, ModelSpan))
    first_context = next(contexts, None)
    parent_run_id = derive_id(trace_id, group.parent_key) if group.parent_key else None
    return Run(
        run_id=derive_id(trace_id, group.key),
        trace_id=trace_id,
        parent_run_id=parent_run_id,
        root_run_id=parent_run_id,
        agent=_first(span.agent for span in spans) or spans[-1].service,
        version=_first(span.version for span in spans) or spans[-1].service_version,
        received_ns=min(span.received_ns for span in spans),
        arrival=_arrival(spans),
        case=agent_span.case,
        trial=agent_span.trial,
        conversation_id=_first(span.conversation for span in [*spans, group.above] if span),
        opening=first_context.opening if first_context else None,
        started_ns=started_ns,
        ended_ns=ended_ns if arrived else None,
        complete=arrived and len(steps) >= (agent_span.step_count or 0),
        status=status,
        error=_first(span.error for span in outer) if status == "error" else None,
        success=agent_span.success,
        labels=agent_span.labels,
        declared_effects=agent_span.declared_effects,
        read_only_hints=agent_span.read_only_hints,
        limits=agent_span.limits,
        side_costs_usd=tuple(call.cost_usd for call in side_calls),
        context=agent_span.context,
        called_by_tool=group.above is not None and isinstance(group.above.detail, ToolSpan),
        blocked=agent_span.blocked,
        steps=steps,
        calls=calls,
        findings=(agent_span.trip, *agent_span.warnings)
        if agent_span.trip
        else agent_span.warnings,
    )


def _arrival(spans: list[NormalizedSpan]) -> Arrival | None:
    """Return None for a run that was imported, or that is too old to be live."""
    last = max(spans, key=lambda span: (span.received_ns, span.end_ns or 0, span.span_id))
    lag_ns = last.received_ns - (last.end_ns or last.start_ns or last.received_ns)
    return Arrival(last.received_ns, last.sender) if last.sender and lag_ns < _MAX_LAG_NS else None


def _with_tools(tools: str, step: Step) -> Step:
    """Give a step the tools that some frameworks list only once, on the agent's span."""
    if step.prompt is None or step.prompt.tools or step.in_tool:
        return step
    return replace(step, prompt=replace(step.prompt, tools=tools))


def _status(outer: list[NormalizedSpan]) -> Status:
    return next((span.status for span in outer if span.status != "ok"), "ok")


def _first(names: Iterable[str | None]) -> str | None:
    return next(filter(None, names), None)
