"""Turn operators' decisions in one case into tool calls that can be compared with an agent's."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.records.decisions import Action
from shadowloop.rules.arguments import canonical_arguments, name_key, parse_json
from shadowloop.rules.cells import cell_value
from shadowloop.rules.comparison import OTHER_ARGUMENTS, Call, is_same_call
from shadowloop.rules.fields import argument_schemas
from shadowloop.rules.matching import MOST_LOOSE_PAIRS

Path = tuple[str, ...]
Parameters = Mapping[Path, Sequence[Any]]
"""Each argument of one tool, by the keys that lead to it, with the values that it was given."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_BRACKETED = re.compile(r"[(\[].*[)\]]")
_FILLER_WORDS = frozenset({"id", "ids", "no", "nr", "num", "number", "usd", "eur", "gbp", "s"})
_MOST_DEPTH = 8


class MatchedActions(NamedTuple):
    """The actions of a case, with arguments in place of their columns."""

    actions: list[Action]
    unmatched_columns: list[str]
    """Each `tool.column` that matches no argument, where the tool has one that no column gives."""


def column_name(header: str) -> str:
    """Return a header or an argument's name in one spelling: `Order ID` gives `order_id`."""
    return "_".join(_WORD.findall(_BRACKETED.sub("", header))).lower()


def respell_tools(
    decisions: Sequence[Sequence[Action]], known: Collection[str] = ()
) -> list[list[Action]]:
    """Return the actions with one spelling of each tool, which is a `known` one where one fits."""
    written = {action.tool for actions in decisions for action in actions}
    spellings = {name_key(tool): tool for tool in (*sorted(written), *sorted(known))}
    return [
        [
            each if each.tool in known else replace(each, tool=spellings[name_key(each.tool)])
            for each in actions
        ]
        for actions in decisions
    ]


def merge_decisions(decisions: Sequence[Sequence[Action]]) -> list[Action]:
    """Return the actions of a case, given those of each file or request that named it.

    Exports overlap and requests are retried, so an action counts as often as any one of them
    says. An action with only some or none of its arguments is taken for one that has the rest.
    """
    detailed: Counter[Call] = Counter()
    tools: Counter[str] = Counter()
    for actions in decisions:
        tools |= Counter(action.tool for action in actions)
        detailed |= Counter(
            Call(action.tool, canonical_arguments(action.tool, given))
            for action in actions
            if (given := action.arguments or action.columns) is not None
        )
    calls = list(detailed.elements())
    surplus = Counter(call.tool for call in calls) - tools
    if surplus and len(calls) ** 2 <= MOST_LOOSE_PAIRS:
        for call in [call for call in calls if OTHER_ARGUMENTS in call.arguments]:
            fuller = (other for other in calls if len(other.arguments) > len(call.arguments))
            whole = (other for other in calls if OTHER_ARGUMENTS not in other.arguments)
            if surplus[call.tool] and any(
                is_same_call(call, other, Agent()) for other in (*fuller, *whole)
            ):
                calls.remove(call)
                surplus[call.tool] -= 1
    bare = tools - Counter(call.tool for call in calls)
    return [*(Action(*call) for call in calls), *(Action(tool, None) for tool in bare.elements())]


def match_columns(
    decisions: Sequence[Sequence[Action]], calls: Iterable[Call], omitted: Iterable[Path]
) -> MatchedActions:
    """Match operators' actions to the agent's tools, and their columns to the arguments.

    Args:
        decisions: The actions of each file or request that named the case.
        calls: The agent's calls in the same case, which show the arguments and their types.
        omitted: A tool and an argument for each that the tools define and the calls may lack.
    """
    tools: dict[str, dict[Path, list[Any]]] = defaultdict(dict)
    for call in calls:
        parameters = tools[call.tool]
        with suppress(ValueError, RecursionError):
            for path, value in _leaves(parse_json(call.arguments)):
                parameters.setdefault(path, []).append(value)
    for tool, name in omitted:
        if all(path[0] != name for path in tools[tool]):
            tools[tool][name,] = []
    unmatched: dict[Action, set[str]] = defaultdict(set)

    def matched(action: Action) -> Action:
        if action.columns is None or action.tool not in tools:
            return action
        tool, cells, parameters = action.tool, json.loads(action.columns), tools[action.tool]
        columns = _columns_of(parameters, cells, tool)
        given = _arguments(parameters, {path: str(cells[name]) for path, name in columns.items()})
        action = Action(tool, canonical_arguments(tool, json.dumps(given)) if columns else None)
        if len(columns) < len(parameters):
            unmatched[action].update(f"{tool}.{name}" for name in cells.keys() - columns.values())
        return action

    decisions = respell_tools(decisions, tools)
    actions = merge_decisions([[matched(action) for action in each] for each in decisions])
    return MatchedActions(actions, sorted({name for each in actions for name in unmatched[each]}))


@lru_cache(maxsize=64)
def defined_arguments(tools_json: str | None) -> Mapping[str, tuple[str, ...]]:
    """Return the names of each tool's arguments, from the tools' definitions."""
    return {
        tool: tuple(schema["properties"])
        for tool, schema in argument_schemas(tools_json).items()
        if isinstance(schema.get("properties"), dict)
    }


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict) and value and len(path) < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif path:
        yield path, value


def _columns_of(parameters: Parameters, columns: Iterable[str], tool: str) -> dict[Path, str]:
    """Return the column of each argument that has one, trying the closest names first."""

    def words(name: str, *without: str) -> str:
        return "".join(word for word in column_name(name).split("_") if word not in without)

    tool_words = column_name(tool).split("_")
    spellings: list[Callable[[str], str]] = [
        words,
        lambda name: words(name, *_FILLER_WORDS),
        lambda name: words(name, *_FILLER_WORDS, *tool_words),
    ]
    found: dict[Path, str] = {}
    for spelling in spellings:
        for keys in (slice(None), slice(-1, None)):  # `address.city`, and then only `city`
            paths, names = defaultdict(list), defaultdict(list)
            for path in parameters.keys() - found.keys():
                paths[spelling(" ".join(path[keys]))].append(path)
            for name in set(columns).difference(found.values()):
                names[spelling(name)].append(name)
            for key in paths.keys() & names.keys() - {""}:
                if len(paths[key]) == len(names[key]) == 1:
                    found[paths[key][0]] = names[key][0]
    return found


def _arguments(parameters: Parameters, cells: Mapping[Path, str]) -> dict[str, Any]:
    """Return the arguments that the cells give. An object that lacks some is marked as such."""
    arguments: dict[str, Any] = {}
    for path in sorted(parameters, key=len):
        inner = arguments
        for key in path[:-1]:
            if not isinstance(inner.get(key), dict):
                inner[key] = {}
            inner = inner[key]
        if path in cells:
            inner[path[-1]] = cell_value(cells[path], parameters[path])
        else:
            inner[OTHER_ARGUMENTS] = "(any)"
    return arguments
