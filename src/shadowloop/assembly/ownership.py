"""Which run each span of a trace belongs to, whatever lies between them and whatever is missing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from shadowloop.assembly.duplicates import once_each
from shadowloop.assembly.observations import AgentSeen, ModelSeen, Observation, StepSeen, ToolSeen


@dataclass
class RunSpans:
    """`root` is the agent span. Without one, `tops` are the highest spans that have arrived.

    `above` is the request or agent around the root, which may be what names the conversation.
    """

    key: str
    root: Observation | None = None
    above: Observation | None = None
    parent_key: str | None = None
    members: list[Observation] = field(default_factory=list)
    tops: dict[str, Observation] = field(default_factory=dict)


class _Tree:
    def __init__(self, spans: Mapping[str, Observation]) -> None:
        self._spans = spans
        self._above: dict[str, Observation] = {}
        self._owners: dict[str, str | None] = {}

    def above(self, span: Observation) -> Observation:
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

    def holder(self, span: Observation) -> Observation | None:
        parent = self._spans.get(span.parent_id or "")
        above = parent if parent and parent.seen is not None else self.above(span)
        return above if above is not span and above.seen is not None else None

    def owner(self, span: Observation) -> str | None:
        """The id of the agent span that `span` is, or lies under."""
        if span.run_span and not isinstance(span.seen, AgentSeen):
            return span.run_span
        passed: dict[str, None] = {}
        owner = None
        current: Observation | None = span
        while current is not None and owner is None and current.span_id not in passed:
            if current.span_id in self._owners:
                owner = self._owners[current.span_id]
                break
            passed[current.span_id] = None
            owner = current.span_id if isinstance(current.seen, AgentSeen) else current.run_span
            current = self.holder(current)
        self._owners.update(dict.fromkeys(passed, owner))
        return owner


def _second_records(known: list[Observation], tree: _Tree) -> Iterator[Observation]:
    """Other people's agent spans that record a run once more, and are no runs of their own."""
    agents = [span for span in known if isinstance(span.seen, AgentSeen) and not span.is_ours]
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


def _is_attached(span: Observation) -> bool:
    return isinstance(span.seen, AgentSeen) and span.seen.is_attached


def _repeats(span: Observation, holder: Observation | None) -> bool:
    if holder is None or not isinstance(holder.seen, AgentSeen):
        return False
    is_implied = isinstance(span.seen, AgentSeen) and span.seen.is_implied
    return is_implied or (span.agent == holder.agent and span.source != holder.source)


def group_by_run(spans: Mapping[str, Observation]) -> list[RunSpans]:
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
        if holder and holder.span_id in merged_away and isinstance(span.seen, ToolSeen):
            # Our tool inside a framework's own record of it belongs to the framework's agent.
            owner, holder = tree.owner(holder) or owner, tree.holder(holder)
        key = owner or f"service {span.service}"
        run = runs.get(key) or runs.setdefault(key, RunSpans(key))
        if isinstance(span.seen, AgentSeen):
            run.root = span
            run.above = tree.above(span)
            run.parent_key = tree.owner(holder) if holder else None
            continue
        if holder and holder.span_id in merged_away and isinstance(holder.seen, ModelSeen):
            holder = tree.holder(holder)
        if holder and isinstance(holder.seen, StepSeen):
            span = span if span.step else span._replace(step=holder.step)
            holder = tree.holder(holder)  # a model call inside a tool opens its step there
        if holder and isinstance(holder.seen, ToolSeen):
            span = span._replace(in_tool=True)
        run.members.append(span)
    for span in known if any(key.startswith("service ") for key in runs) else ():
        run_of_service = runs.get(f"service {span.service}")
        if run_of_service and tree.owner(span) is None and tree.holder(span) is None:
            top = tree.above(span)
            run_of_service.tops[top.span_id] = top
    return list(runs.values())
