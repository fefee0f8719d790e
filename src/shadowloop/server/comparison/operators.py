"""Conversion of operators' actions to tool calls, with spreadsheet columns matched to arguments."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from dateutil import parser as date_parser

from shadowloop.records.runs import OperatorAction
from shadowloop.rules.comparison.arguments import (
    MAX_LOOSE_PAIRS,
    canonical_arguments,
    name_key,
    parse_canonical_json,
)
from shadowloop.rules.comparison.calls import OTHER_ARGUMENTS, Call, is_same_call
from shadowloop.rules.comparison.fields import argument_schemas
from shadowloop.server.config.root import AgentConfig

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY)"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+(]?)\s*{_CURRENCY}?\s*(?P<minus>-?)(?P<digits>\d[\d.,'\s]{{0,40}}?)"
    rf"\s*{_CURRENCY}?\)?"
)
_DECIMAL_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:,\d\d)*(?:[,'\s]\d{3})+)(?:\.\d+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "0"), False
)
_WHOLE_DATE = re.compile(r"\w{1,9}\W{1,2}\w{1,9}\W{1,2}\d{1,4}(?:[\sT].{1,30})?|\w+, .{6,40}")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_LIST_SEPARATOR = re.compile(r"\s*[,;|\n]\s*")

ArgumentPath = tuple[str, ...]
"""The keys that lead to an argument."""
_ArgumentValues = Mapping[ArgumentPath, Sequence[Any]]
"""Each argument of one tool, by the keys that lead to it, with the values that it was given."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_BRACKETED = re.compile(r"[(\[].*[)\]]")
_FILLER_WORDS = frozenset({"id", "ids", "no", "nr", "num", "number", "usd", "eur", "gbp", "s"})
_MAX_DEPTH = 8
_EXACT = AgentConfig()
"""The default settings, under which no argument is ignored or has a tolerance."""


class MatchedActions(NamedTuple):
    """The actions of a case, with arguments in place of their columns."""

    actions: list[OperatorAction]
    unmatched_columns: list[str]
    """Each `tool.column` that matches no argument, where the tool has one that no column gives."""


def match_columns(
    decisions: Sequence[Sequence[OperatorAction]],
    calls: Iterable[Call],
    omitted: Iterable[ArgumentPath],
) -> MatchedActions:
    """Match operators' actions to the agent's tools, and their columns to the arguments.

    Args:
        decisions: The actions of each file or request that named the case.
        calls: The agent's calls in the same case, which show the arguments and their types.
        omitted: A tool and an argument for each that the tools define and the calls may lack.
    """
    tools: dict[str, dict[ArgumentPath, list[Any]]] = defaultdict(dict)
    for call in calls:
        parameters = tools[call.tool]
        with suppress(ValueError, RecursionError):
            for path, value in _leaves(parse_canonical_json(call.arguments)):
                parameters.setdefault(path, []).append(value)
    for tool, name in omitted:
        if all(path[0] != name for path in tools[tool]):
            tools[tool][name,] = []
    unmatched: dict[OperatorAction, set[str]] = defaultdict(set)

    def matched(action: OperatorAction) -> OperatorAction:
        if action.columns is None or action.tool not in tools:
            return action
        tool, cells, parameters = action.tool, json.loads(action.columns), tools[action.tool]
        columns = _match_names(parameters, cells, tool)
        given = _build_arguments(
            parameters, {path: str(cells[name]) for path, name in columns.items()}
        )
        action = OperatorAction(
            tool, canonical_arguments(tool, json.dumps(given)) if columns else None
        )
        if len(columns) < len(parameters):
            unmatched[action].update(f"{tool}.{name}" for name in cells.keys() - columns.values())
        return action

    decisions = respell_tools(decisions, tools)
    actions = merge_decisions([[matched(action) for action in decision] for decision in decisions])
    return MatchedActions(
        actions, sorted({name for action in actions for name in unmatched[action]})
    )


def merge_decisions(decisions: Sequence[Sequence[OperatorAction]]) -> list[OperatorAction]:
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
    if surplus and len(calls) ** 2 <= MAX_LOOSE_PAIRS:
        for call in [call for call in calls if OTHER_ARGUMENTS in call.arguments]:
            fuller = (other for other in calls if len(other.arguments) > len(call.arguments))
            whole = (other for other in calls if OTHER_ARGUMENTS not in other.arguments)
            if surplus[call.tool] and any(
                is_same_call(call, other, _EXACT) for other in (*fuller, *whole)
            ):
                calls.remove(call)
                surplus[call.tool] -= 1
    bare = tools - Counter(call.tool for call in calls)
    return [
        *(OperatorAction(*call) for call in calls),
        *(OperatorAction(tool, None) for tool in bare.elements()),
    ]


def respell_tools(
    decisions: Sequence[Sequence[OperatorAction]], known: Collection[str] = ()
) -> list[list[OperatorAction]]:
    """Return the actions with one spelling of each tool, which is a `known` one where one fits."""
    written = {action.tool for actions in decisions for action in actions}
    spellings = {name_key(tool): tool for tool in (*sorted(written), *sorted(known))}
    return [
        [
            action
            if action.tool in known
            else replace(action, tool=spellings[name_key(action.tool)])
            for action in actions
        ]
        for actions in decisions
    ]


@lru_cache(maxsize=64)
def defined_arguments(tools_json: str | None) -> Mapping[str, tuple[str, ...]]:
    """Return the names of each tool's arguments, from the tools' definitions."""
    return {
        tool: tuple(schema["properties"])
        for tool, schema in argument_schemas(tools_json).items()
        if isinstance(schema.get("properties"), dict)
    }


def column_name(header: str) -> str:
    """Return a header or an argument's name in one spelling: `Order ID` gives `order_id`."""
    return "_".join(_WORD.findall(_BRACKETED.sub("", header))).lower()


def cell_value(cell: str, examples: Sequence[Any]) -> Any:
    """Return the value in a cell, given the values that the agent gave for the same argument.

    A cell that is another spelling of an example gives that example. Any other cell is read as
    the type of the examples, so that `00123` stays text for an id and `$20.00` becomes a number.
    """
    if cell in examples:
        return cell
    values = [_as_type_of(example, cell) for example in examples if example is not None]
    return next((value for value in values if value in examples), values[0] if values else cell)


def numbers_in(cell: str) -> tuple[Decimal | None, Decimal | None]:
    """Return the number in a cell as read with a decimal point, and as read with a decimal comma.

    Each is None where the cell cannot be read that way. `$1,200.50` has only the first.
    """
    found = _AMOUNT.fullmatch(unicodedata.normalize("NFKC", cell))
    if found is None:
        return None, None
    sign = "-" if found["sign"] in ("-", "(") or found["minus"] else ""

    def read(digits: str) -> Decimal | None:
        is_valid = _DECIMAL_POINT.fullmatch(digits)
        return Decimal(sign + re.sub(r"[^\d.]", "", digits)) if is_valid else None

    return read(found["digits"]), read(found["digits"].translate(_SWAP_MARKS))


def with_decimal_point(cell: str) -> str:
    """Return a number that was written with a decimal comma, with its marks swapped."""
    return cell.translate(_SWAP_MARKS)


def _as_type_of(example: Any, cell: str) -> Any:
    """Return a cell as a value of the example's type, or unchanged if it cannot be read as one."""
    if isinstance(example, bool):
        return _TRUTH.get(cell.lower(), cell)
    if isinstance(example, int | float):
        number = _number(cell)
        return cell if number is None else parse_canonical_json(f"{number:f}")
    if isinstance(example, str):
        return example if _is_same_amount(cell, example) or _is_same_date(cell, example) else cell
    with suppress(json.JSONDecodeError):
        if isinstance(value := parse_canonical_json(cell), type(example)):
            return value
    if isinstance(example, list):
        return [cell_value(item, example) for item in _LIST_SEPARATOR.split(cell)]
    return cell


def _number(cell: str) -> Decimal | None:
    return next((number for number in numbers_in(cell) if number is not None), None)


def _is_same_amount(cell: str, text: str) -> bool:
    """Return whether `text` is an amount such as "20.50", and the cell a spelling of it."""
    return re.fullmatch(r"-?\d+\.\d\d", text) is not None and _number(cell) == Decimal(text)


def _is_same_date(cell: str, text: str) -> bool:
    """Return whether `text` is an ISO date or time, and the cell a spelling of it."""
    if re.fullmatch(r"\d{5}", cell):  # A spreadsheet's count of days, saved without its format.
        return text == str(_SPREADSHEET_EPOCH + timedelta(int(cell)))
    if not _WHOLE_DATE.fullmatch(cell):
        return False
    orders = (False,) if cell[:4].isdigit() else (False, True)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        for day_first in orders:
            read = date_parser.parse(cell, dayfirst=day_first)
            if read.replace(tzinfo=read.tzinfo or moment.tzinfo) == moment:
                return True
    return False


def _leaves(value: Any, path: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Any]]:
    if isinstance(value, dict) and value and len(path) < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif path:
        yield path, value


def _match_names(
    parameters: _ArgumentValues, columns: Iterable[str], tool: str
) -> dict[ArgumentPath, str]:
    """Return the column of each argument that has one, trying the closest names first."""

    def words(name: str, *without: str) -> str:
        return "".join(word for word in column_name(name).split("_") if word not in without)

    tool_words = column_name(tool).split("_")
    spellings: list[Callable[[str], str]] = [
        words,
        lambda name: words(name, *_FILLER_WORDS),
        lambda name: words(name, *_FILLER_WORDS, *tool_words),
    ]
    found: dict[ArgumentPath, str] = {}
    for spelling in spellings:
        for keys in (slice(None), slice(-1, None)):  # Try `address.city`, then `city`.
            paths, names = defaultdict(list), defaultdict(list)
            for path in parameters.keys() - found.keys():
                paths[spelling(" ".join(path[keys]))].append(path)
            for name in set(columns).difference(found.values()):
                names[spelling(name)].append(name)
            for key in paths.keys() & names.keys() - {""}:
                if len(paths[key]) == len(names[key]) == 1:
                    found[paths[key][0]] = names[key][0]
    return found


def _build_arguments(
    parameters: _ArgumentValues, cells: Mapping[ArgumentPath, str]
) -> dict[str, Any]:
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
