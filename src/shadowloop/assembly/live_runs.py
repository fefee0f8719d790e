"""A trace's spans to runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from shadowloop.assembly.observations import (
    AgentSeen,
    ModelSeen,
    Observation,
    SideCallSeen,
    ToolSeen,
)
from shadowloop.assembly.ownership import RunSpans, group_by_run
from shadowloop.assembly.resent_history import with_whole_prompts
from shadowloop.assembly.steps import build_steps, time_range
from shadowloop.records.attributes import SHADOW_TRACES
from shadowloop.records.ids import derive_id
from shadowloop.records.runs import Arrival, Run, Status, Step

_NOTHING_SAID = AgentSeen()
# A wrong time zone puts a clock at most this far out. Older spans are history that is sent again.
_LONGEST_LAG_NS = 26 * 3600 * 10**9


def build_runs(trace_id: str, spans: Mapping[str, Observation]) -> list[Run]:
    if trace_id.startswith(SHADOW_TRACES):
        return []
    runs: dict[str, Run] = {}
    for group in group_by_run(spans):
        if group.root is None and all(
            isinstance(span.seen, SideCallSeen) for span in group.members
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


def _run(trace_id: str, group: RunSpans) -> Run:
    root = group.root
    outer = [root] if root else list(group.tops.values())
    spans = [*outer, *group.members]
    said = root.seen if root and isinstance(root.seen, AgentSeen) else _NOTHING_SAID
    arrived = root is not None or (bool(outer) and all(top.is_entry for top in outer))
    status = _status(outer) if arrived else None

    side_calls = [span.seen for span in group.members if isinstance(span.seen, SideCallSeen)]
    looped = [span for span in group.members if not isinstance(span.seen, SideCallSeen)]
    steps, calls = build_steps(looped, stopped=status not in ("ok", None))
    if said.tools:
        steps = tuple(_offering(said.tools, step) for step in steps)
    if status == "ok" and not outer[0].is_ours and any(call.paused for call in calls):
        status = "paused"  # frameworks return as usual, with the question for the person
    if any(step.prompt and step.prompt.gap for step in steps):
        steps = with_whole_prompts(steps)
    started_ns, ended_ns = time_range([root] if root else spans)
    contexts = (span.seen.context for span in group.members if isinstance(span.seen, ModelSeen))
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
        case=said.case,
        trial=said.trial,
        conversation_id=_first(span.conversation for span in [*spans, group.above] if span),
        opening=first_context.opening if first_context else None,
        started_ns=started_ns,
        ended_ns=ended_ns if arrived else None,
        complete=arrived and len(steps) >= (said.step_count or 0),
        status=status,
        success=said.success,
        labels=said.labels,
        declared_effects=said.declared_effects,
        limits=said.limits,
        side_costs_usd=tuple(call.cost_usd for call in side_calls),
        context=said.context,
        called_by_tool=group.above is not None and isinstance(group.above.seen, ToolSeen),
        blocked=said.blocked,
        steps=steps,
        calls=calls,
        findings=(said.trip, *said.warnings) if said.trip else said.warnings,
    )


def _arrival(spans: list[Observation]) -> Arrival | None:
    """Return None for a run that was imported, or that is too old to be live."""
    last = max(spans, key=lambda span: (span.received_ns, span.end_ns or 0, span.span_id))
    lag_ns = last.received_ns - (last.end_ns or last.start_ns or last.received_ns)
    return (
        Arrival(last.received_ns, last.sender) if last.sender and lag_ns < _LONGEST_LAG_NS else None
    )


def _offering(tools: str, step: Step) -> Step:
    """Some frameworks list the tools once, on the agent's span."""
    if step.prompt is None or step.prompt.tools or step.in_tool:
        return step
    return replace(step, prompt=replace(step.prompt, tools=tools))


def _status(outer: list[Observation]) -> Status:
    return next((span.status for span in outer if span.status != "ok"), "ok")


def _first(names: Iterable[str | None]) -> str | None:
    return next(filter(None, names), None)
