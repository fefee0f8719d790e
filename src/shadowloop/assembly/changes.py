"""How two sides' calls differ whatever their values, by which divergences fall into patterns."""

import json
from collections import Counter
from collections.abc import Sequence

import orjson

from shadowloop.rules.comparison import Call


def changes_json(missed: Sequence[Call], extra: Sequence[Call]) -> str:
    """A list of `tool`, `change` and the `arguments` that differ. Arguments must be valid JSON."""
    changes = []
    for tool in sorted({call.tool for call in (*missed, *extra)}):
        theirs = Counter(call.arguments for call in missed if call.tool == tool)
        ours = Counter(call.arguments for call in extra if call.tool == tool)
        change = _change(theirs, ours)
        names = _differing_names(theirs, ours) if change == "arguments" else []
        changes.append({"tool": tool, "change": change, "arguments": names})
    return orjson.dumps(changes).decode()


def _change(theirs: Counter[str], ours: Counter[str]) -> str:
    if theirs == ours:
        return "moved"
    if theirs.total() == ours.total():
        return "arguments"
    if all(ours[each] > count for each, count in theirs.items()):
        return "extra"
    if all(theirs[each] > count for each, count in ours.items()):
        return "missed"
    return "more" if ours.total() > theirs.total() else "fewer"


def _differing_names(theirs: Counter[str], ours: Counter[str]) -> list[str]:
    surplus: Counter[tuple[str, str]] = Counter()
    for side, calls in ((-1, theirs), (1, ours)):
        for arguments in map(json.loads, calls.elements()):
            for name, value in arguments.items() if isinstance(arguments, dict) else ():
                surplus[name, repr(value)] += side
    return sorted({name for (name, _), count in surplus.items() if count})
