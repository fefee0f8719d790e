"""A run and its conversation as a judge is shown them, cut to a size."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from shadowloop.records.dialogue import Called, Event, Said, Told
from shadowloop.records.messages import Message
from shadowloop.rules.assertions.checker import is_recalled

Entry = dict[str, Any]

_CUT = " [cut] "
_MOST_EARLIER = 500  # entries; it bounds the work for each run of a long conversation
_SHORTEST_RESULT = 200  # characters
_WORDS_PER_RESULT = 5  # how much longer than a tool's result other text may be
_FRAME_BYTES = 100  # the keys around the entries, and the counts of those left out
_AGENTS = ("agent", "called", "arguments")
# A quotation may differ in case, spacing, quotation marks, escapes and Markdown's emphasis.
_TOKEN = re.compile(r"[a-z0-9]+|[^\s\"'`*\\\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Only what the agent said and called in the run has a `step`."""

    earlier: Sequence[Entry]
    run: Sequence[Entry]
    is_abridged: bool

    @property
    def json(self) -> str:
        return orjson.dumps({"earlier": self.earlier, "run": self.run}).decode()

    def has_step(self, step: int) -> bool:
        return any(entry.get("step") == step for entry in self.run)

    def agent_said(self, quote: str, step: int | None = None) -> bool:
        """At that step of the run, or else anywhere."""
        entries = (*self.earlier, *self.run)
        chosen = (entry for entry in entries if step is None or entry.get("step") == step)
        return _holds(quote, (" ".join(each.get(key, "") for key in _AGENTS) for each in chosen))

    def anyone_said(self, quote: str) -> bool:
        values = (value for entry in (*self.earlier, *self.run) for value in entry.values())
        return self.agent_said(quote) or _holds(quote, map(str, values))


def wording(text: str) -> str:
    return " ".join(_TOKEN.findall(text.casefold().replace("\\n", " "))).strip(" .…")


def _holds(quote: str, texts: Iterable[str]) -> bool:
    words = wording(quote)
    return bool(words) and any(f" {words} " in f" {wording(text)} " for text in texts)


def excerpt_of(earlier: Sequence[Event], events: Sequence[Event], most_bytes: int) -> Excerpt:
    """Long texts are cut first, tools' results hardest; then the oldest entries, then mid-run."""
    history = [*earlier, *filter(is_recalled, events)]
    before = _entries(history[-_MOST_EARLIER:], has_steps=False)
    run = _entries((each for each in events if not is_recalled(each)), has_steps=True)
    room = most_bytes - _FRAME_BYTES
    is_abridged = len(history) > _MOST_EARLIER
    if is_abridged:
        before.insert(0, {"left_out": len(history) - _MOST_EARLIER})

    longest = room
    while True:
        short_before, short_run = _shortened(before, longest), _shortened(run, longest)
        if _size(short_before) + _size(short_run) <= room:
            is_whole = short_before == before and short_run == run
            return Excerpt(short_before, short_run, is_abridged or not is_whole)
        if longest == _SHORTEST_RESULT:
            break
        longest = max(longest // 2, _SHORTEST_RESULT)

    short_run = _ends(short_run, room - min(_size(short_before), room // 4))
    newest = _fitting(short_before[::-1], room - _size(short_run))[::-1]
    return Excerpt([*_left_out(len(before) - len(newest)), *newest], short_run, is_abridged=True)


def abridged_messages(messages: Sequence[Message], most_bytes: int) -> list[Entry]:
    """Return a prompt cut to a size: long texts first, and then the middle of the conversation."""
    entries: list[Entry] = []
    for message in messages:
        entries += [{"result": result.content} for result in message.results]
        if message.text:
            entries.append({message.role: message.text})
        entries += [{"called": each.name, "arguments": each.arguments} for each in message.requests]
    longest = most_bytes
    while _size(short := _shortened(entries, longest)) > most_bytes and longest > _SHORTEST_RESULT:
        longest = max(longest // 2, _SHORTEST_RESULT)
    return _ends(short, most_bytes)


def _entries(events: Iterable[Event], *, has_steps: bool) -> list[Entry]:
    entries = []
    for event in events:
        entry: Entry = {}
        if isinstance(event, Told):
            entry = {"result" if event.by == "tool" else event.by: event.text}
        elif isinstance(event, (Said, Called)):
            entry = {"step": event.step if has_steps else None, **dict(_deed(event))}
        if entry:
            entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def _deed(event: Said | Called) -> Iterator[tuple[str, object]]:
    if isinstance(event, Said):
        yield "agent", event.text
    else:
        call = event.call
        yield from (("called", call.tool), ("arguments", call.arguments), ("result", call.result))
        yield "failed", call.failed or None


def _shortened(entries: Sequence[Entry], longest_result: int) -> list[Entry]:
    def short(key: str, value: object) -> object:
        longest = longest_result * (1 if key == "result" else _WORDS_PER_RESULT)
        if not isinstance(value, str) or len(value) <= longest:
            return value
        return value[: longest * 2 // 3] + _CUT + value[-(longest // 3 - len(_CUT)) :]

    return [{key: short(key, value) for key, value in entry.items()} for entry in entries]


def _ends(run: list[Entry], room: int) -> list[Entry]:
    """The request stands at the start, and the answer at the end."""
    if _size(run) <= room:
        return run
    first = _fitting(run, room // 3)
    last = _fitting(run[::-1], room - _size(first))[::-1]
    return [*first, *_left_out(len(run) - len(first) - len(last)), *last]


def _fitting(entries: list[Entry], room: int) -> list[Entry]:
    totals = itertools.accumulate(_size([entry]) for entry in entries)
    return entries[: len(list(itertools.takewhile(lambda total: total <= room, totals)))]


def _left_out(count: int) -> list[Entry]:
    return [{"left_out": count}] if count else []


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(orjson.dumps(entry)) + 1 for entry in entries)
