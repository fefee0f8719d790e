"""One thing that was said or done, and its arguments as lines that can be marked."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shadowloop.records.config import Agent
from shadowloop.rules.comparison import Call, comparable

LONGEST_TEXT = 4000
_MOST_ARGUMENTS = 60
_DEEPEST = 8


@dataclass(frozen=True, kw_only=True)
class Argument:
    """A value at a path such as `items[0].id`. One that `is_ignored` is never compared."""

    path: str
    value: str
    differs: bool = False
    is_ignored: bool = False


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A call's `text` is its result. It `counts` if it is among a comparison's missed or extra."""

    kind: Literal["system", "user", "reply", "call", "result", "error"]
    text: str | None = None
    tool: str | None = None
    arguments: Sequence[Argument] = ()
    effect: str | None = None
    failed: bool | None = None
    counts: bool = False
    run_id: str | None = None
    step: int | None = None
    turn: int | None = None


@dataclass(frozen=True)
class Move:
    """An entry, with the form in which its call is compared."""

    entry: Entry
    call: Call | None = None

    def changed(self, **fields: object) -> "Move":
        return Move(replace(self.entry, **fields), self.call)  # type: ignore[arg-type]


def cut(text: str | None, longest: int = LONGEST_TEXT) -> str | None:
    return text if text is None or len(text) <= longest else f"{text[:longest]} … [cut]"


def call_move(tool: str, arguments: str | None, agent: Agent) -> Move:
    call = comparable(tool, arguments, agent)
    compared = dict(_leaves(json.loads(call.arguments)))
    whole = comparable(tool, arguments, agent.model_copy(update={"ignore_arguments": ()}))
    lines = [
        Argument(path=path, value=value, is_ignored=path not in compared)
        for path, value in _leaves(json.loads(whole.arguments))
    ]
    lines = [replace(each, value=compared.get(each.path, each.value)) for each in lines]
    return Move(Entry(kind="call", tool=tool, arguments=lines), call)


def marked(move: Move, other: Move | None) -> Entry:
    """With the arguments in which it differs from `other`, which stay where there are too many."""
    theirs = {each.path: each.value for each in other.entry.arguments} if other else None
    lines = [
        replace(
            each,
            value=cut(each.value) or "",
            differs=theirs is not None
            and not each.is_ignored
            and theirs.get(each.path) != each.value,
        )
        for each in move.entry.arguments
    ]
    if (left_out := len(lines) - _MOST_ARGUMENTS) > 0:
        lines = sorted(lines, key=lambda each: not each.differs)[:_MOST_ARGUMENTS]
        lines.append(Argument(path="…", value=f"{left_out:,} more", is_ignored=True))
    return replace(move.entry, arguments=lines)


def _leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or not path) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(value, list) and value and depth < _DEEPEST:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]", depth + 1)
    else:
        yield path, json.dumps(value, ensure_ascii=False)
