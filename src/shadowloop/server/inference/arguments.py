"""Finds the arguments that are prose, and the lists whose order does not matter."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shadowloop.formats.values import fields, json_text
from shadowloop.records.errors import counted
from shadowloop.records.runs import Effect
from shadowloop.rules.comparison.arguments import canonical_arguments, name_words
from shadowloop.rules.comparison.fields import choice_arguments, is_sentence, style_of
from shadowloop.rules.tool_calls import has_worked
from shadowloop.server.inference.traffic import SampledCall, Tool, is_fit_to_write

_MAX_DEPTH = 4
_MIN_TEXTS = 5
_MIN_PROSE_SHARE = 0.75
_MIN_CONVERSATIONS = 3
_NOTES = frozenset(
    ["summary", "reason", "note", "notes", "context", "explanation", "reasoning", "rationale"]
)
_THOUGHTS = frozenset(["thought", "thoughts", "thinking", "reasoning", "rationale", "reflection"])
_SETS = frozenset(["ids", "tags", "labels", "recipients", "participants", "attendees", "members"])
_SEQUENCE = re.compile(
    r"\b(?:re(?:order|arrange|rank)|sort|rank|arrange|sequen|priorit|preference|step|route|path|stop"
    r"|waypoint|leg|segment|flight|itinerar|arg[sv]|command|coordinate|point|range|row|column|value"
    r"|playlist|queue|position|ordered|ordering|chronolog|respective|correspond)"
    r"|\b(?:in|same|the given|that) order\b|\border (?:by|matters|of|in which)\b"
)
_ANY_ORDER = re.compile(r"\bany order\b|\bunordered\b|\border (?:does not|doesn't) matter")


class ArgumentChoice(NamedTuple):
    """An argument for one of the settings, and the evidence for it."""

    path: str
    """The tool and the keys, joined by dots."""
    reason: str
    is_applied: bool
    """False for one that is only suggested."""


def prose_arguments(tool: Tool, effect: Effect) -> Iterator[ArgumentChoice]:
    """Yield a tool's arguments that are worded anew in nearly every call.

    Only a note to a colleague, or the model's own thought, is left out of comparisons. Any other
    text may be what the customer gets, so that is for the user to decide.
    """
    definitions = [{"name": tool.name, "parameters": schema} for schema in tool.schemas]
    choices = {path for one in definitions for path in choice_arguments(json_text([one]))}
    for keys, uses in _arguments(tool).items():
        path = ".".join([tool.name, *keys])
        # Trials of one case may repeat a text, which does not make it one of a list.
        given = {(made.run.case_id, value) for made, value in uses if isinstance(value, str)}
        texts = sorted({value for _, value in given if value})
        sentences = [text for text in texts if is_sentence(text)]
        is_varied = len(sentences) >= max(_MIN_TEXTS, _MIN_PROSE_SHARE * len(given))
        if not is_varied or path in choices or style_of(path, sentences) != "prose":
            continue
        last = "".join(name_words(keys[-1])[-1:])
        is_aside = last in {"handoff": _NOTES, "read": _THOUGHTS}.get(effect, ())
        if is_aside or effect != "read":  # A read's text says what is looked up.
            reason = f"{len(sentences):,} different sentences in {counted(len(uses), 'call')}"
            yield ArgumentChoice(path, reason, is_aside)


def unordered_arguments(tool: Tool) -> Iterator[ArgumentChoice]:
    """Yield a tool's lists that came in different orders to the same effect, or are called sets."""
    arguments = _arguments(tool)
    for keys, uses in arguments.items():
        lists = [(made, value) for made, value in uses if isinstance(value, list) and value[1:]]
        schemas = [_schema_at(schema, keys) for schema in tool.schemas]
        described = " ".join(str(schema.get("description", "")) for schema in schemas).lower()
        path = ".".join([tool.name, *keys])
        if not lists or _has_partner(keys, lists):
            continue
        if _ANY_ORDER.search(described):
            yield ArgumentChoice(path, "its description says that order does not matter", True)
            continue
        is_named_order = name_words(keys[-1])[-1:] == ("order",)
        if is_named_order or _SEQUENCE.search(" ".join([*name_words(path), described])):
            continue
        reordered = _reordered(tool.name, path, [made for made, _ in lists])
        if same := sum(map(_had_same_effect, reordered)):
            # A tool that always answers "ok" shows nothing by doing so again.
            is_telling = len({made.call.result for made in tool.calls if has_worked(made.call)}) > 1
            is_set = not _SETS.isdisjoint(name_words(keys[-1])[-1:])
            reason = f"came in another order {counted(same, 'time')}, to the same effect"
            yield ArgumentChoice(path, reason, same == len(reordered) and (is_telling or is_set))
        elif any(schema.get("uniqueItems") is True for schema in schemas):
            yield ArgumentChoice(path, "its schema allows each item once, as in a set", False)


def is_argument_name(tool: Tool, keys: Sequence[str], uses: Sequence[SampledCall]) -> bool:
    """Return whether keys name an argument. Those of a mapping are data, such as users' names."""
    if not all(map(is_fit_to_write, keys)):
        return False
    if any(_schema_at(schema, keys) for schema in tool.schemas):
        return True
    conversations = {made.run.conversation_key for made in uses}
    return len(keys) == 1 and len(conversations) >= _MIN_CONVERSATIONS


def _arguments(tool: Tool) -> dict[tuple[str, ...], list[tuple[SampledCall, Any]]]:
    """Return the values of each argument, by its keys. As in the settings, a list adds no key."""
    found = defaultdict(list)
    for made in tool.calls:
        pending: list[tuple[tuple[str, ...], Mapping[str, Any]]] = [((), made.arguments)]
        while pending:
            above, table = pending.pop()
            for key, value in table.items():
                found[*above, key].append((made, value))
                inner = value if isinstance(value, list) else [value]
                if len(above) < _MAX_DEPTH:
                    pending += [((*above, key), item) for item in inner if isinstance(item, dict)]
    return {
        keys: uses
        for keys, uses in sorted(found.items())
        if is_argument_name(tool, keys, [made for made, _ in uses])
    }


def _schema_at(schema: Mapping[str, Any], keys: Sequence[str]) -> Mapping[str, Any]:
    for key in keys:
        schema = fields(fields(fields(schema.get("items") or schema).get("properties")).get(key))
    return schema


def _has_partner(keys: Sequence[str], lists: Sequence[tuple[SampledCall, list[Any]]]) -> bool:
    """Return whether another list is nearly always as long, so that items pair up by position."""

    def is_paired(made: SampledCall, own: list[Any]) -> bool:
        table = made.arguments
        for key in keys[:-1]:
            table = fields(table.get(key))
        others = (value for value in table.values() if isinstance(value, list) and value is not own)
        return any(len(other) == len(own) for other in others)

    return sum(is_paired(made, own) for made, own in lists) > len(lists) / 2


def _reordered(tool: str, path: str, calls: Sequence[SampledCall]) -> list[list[SampledCall]]:
    """Return the groups of successful calls that differ only in the order of one list."""
    groups: dict[str, dict[str, SampledCall]] = defaultdict(dict)
    for made in calls:
        if made.call.result is not None and has_worked(made.call):
            given = made.call.arguments or ""
            unordered = canonical_arguments(tool, given, unordered=[glob.escape(path)])
            groups[unordered].setdefault(canonical_arguments(tool, given), made)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _had_same_effect(calls: Sequence[SampledCall]) -> bool:
    """Return whether calls got the same result, apart from the order of its lists."""
    results = {canonical_arguments("", made.call.result or "", unordered=["*"]) for made in calls}
    if len(results) == 1:
        return True
    # Results may hold a time or a new id. Then one case that was solved in both ways shows it.
    outcomes = {(made.run.case, made.run.success) for made in calls}
    return len(outcomes) == 1 and calls[0].run.case is not None and calls[0].run.success is True
