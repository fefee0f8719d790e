"""Finds the rules of order that an agent kept in every sampled conversation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shadowloop.formats.values import json_text
from shadowloop.records.runs import Effect
from shadowloop.rules.tool_calls import has_worked
from shadowloop.server.inference.arguments import is_argument_name
from shadowloop.server.inference.traffic import SampledCall, Traffic

MIN_CONVERSATIONS = 20
"""A rule that is broken in one conversation of seven holds this long less than 5% of the time."""

_RULES_FOR_A_WRITE = 2


class OrderRule(NamedTuple):
    """A tool that had always succeeded before a write was called."""

    first: str
    then: str
    same: tuple[str, ...]
    """The arguments that were always equal in the two calls."""
    conversations: int


def order_rules(traffic: Traffic, effects: Mapping[str, Effect]) -> Iterator[OrderRule]:
    """Yield the most telling rules for each write among the tools in `effects`."""
    # For each write, the tools that came before every call, and the arguments that they shared.
    kept: dict[str, dict[str, set[str]]] = {}
    support = dict.fromkeys(effects, 0)
    for calls in traffic.conversations:
        for name in {made.call.tool for made in calls} & support.keys():
            support[name] += 1
        for then, before in _predecessors(calls, effects):
            earlier = kept.get(then, before)
            kept[then] = {
                first: earlier[first] & before[first] for first in earlier if first in before
            }

    for then, firsts in sorted(kept.items()):
        if support[then] < MIN_CONVERSATIONS:
            continue
        tool = traffic.tools[then]
        rules = []
        for first, shared in firsts.items():
            names = [name for name in sorted(shared) if is_argument_name(tool, [name], tool.calls)]
            # Each was seen in some earlier call, but maybe not all in one. So a rule takes one.
            same = sorted(names, key=lambda name: -len(_values(tool.calls, name)))[:1]
            rules.append(OrderRule(first, then, tuple(same), support[then]))
        # A tool that is called less often in general says more by always coming first.
        rules.sort(key=lambda rule: (not rule.same, support[rule.first], rule.first))
        yield from rules[:_RULES_FOR_A_WRITE]


def _predecessors(
    calls: Sequence[SampledCall], effects: Mapping[str, Effect]
) -> Iterator[tuple[str, dict[str, set[str]]]]:
    """Yield each write's tool, with the tools that had succeeded and the arguments they shared."""
    seen: dict[str, set[tuple[str, str]]] = {}
    waiting: list[tuple[SampledCall, set[tuple[str, str]]]] = []
    for made in calls:
        # Calls of one step are chosen together, so none of them relies on another's result.
        if waiting and not _is_same_step(waiting[0][0], made):
            for earlier, given in waiting:
                seen.setdefault(earlier.call.tool, set()).update(given)
            waiting.clear()
        tool = made.call.tool
        values = {(name, json_text(value)) for name, value in made.arguments.items()}
        if effects.get(tool) == "write":
            shared = {first: {name for name, _ in values & given} for first, given in seen.items()}
            yield tool, {first: names for first, names in shared.items() if first != tool}
        if tool in effects and has_worked(made.call):
            waiting.append((made, values))


def _is_same_step(one: SampledCall, other: SampledCall) -> bool:
    by_model = one.call.origin == other.call.origin == "model" and one.call.step is not None
    return by_model and one.run is other.run and one.call.step == other.call.step


def _values(calls: Sequence[SampledCall], name: str) -> set[str]:
    return {json_text(made.arguments.get(name)) for made in calls}
