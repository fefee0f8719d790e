"""Cache points: the marks up to which Claude and Bedrock cache a prompt.

An agent moves them at every step, so they are recorded as an extra beside the messages. The history
then stays a prefix of the next one. A point counts messages from the end, so that it keeps its
place when the instructions are replaced, or when the start of the history is restored.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shadowloop.formats.requests import SYSTEM_ROLES, OutgoingPrompt
from shadowloop.formats.values import fields, items, text

Block = dict[str, Any]
Point = dict[str, Any]
"""`in` is "tools", "system", "request" or a message's negative index. `index` is the tool's or the
block's, and -1 for the last. `ttl` is optional."""

MARKS = ("cache_control", "cachePoint")
"""The names of the extra that lists the points, which are Anthropic's and Bedrock's own."""

_MAX_POINTS = 4
_PLACES = ("tools", "system", "request")
_UNCACHEABLE = ("thinking", "redacted_thinking")
_AUTOMATIC_POINTS = ({"in": "system", "index": -1}, {"in": -1, "index": -1})


def find_points(
    request: Mapping[str, Any], tools: Sequence[object]
) -> tuple[list[Point], Sequence[object]]:
    """Return a request's cache points, and its messages without them."""
    points = [*_points_in("tools", tools), *_points_in("system", request.get("system"))]
    messages = list(items(request.get("messages")))
    is_leading = True
    for position, raw in enumerate(messages):
        message = fields(raw)
        is_leading = is_leading and message.get("role") in SYSTEM_ROLES
        content = message.get("content")
        if isinstance(content, str) and "cache_control" not in message:
            continue
        place = "system" if is_leading else position - len(messages)
        if found := [*_points_in(place, content), *_point_at(place, -1, message)]:
            points += found
            unmarked = [_unmarked(block) for block in items(content) if not _is_point(block)]
            messages[position] = {**_unmarked(message), "content": unmarked or content}
    return [*points, *_point_at("request", -1, request)], messages


def take_points(prompt: OutgoingPrompt, *, automatic: bool = True) -> list[Point]:
    """Return the points to send. Spans come from outside, so each one is checked.

    If the reference's provider cached without being told where, the points are those that have the
    same effect: after the instructions, and after the last message.
    """
    if automatic and prompt.was_cached and prompt.unsent.keys().isdisjoint(MARKS):
        return [] if "cache_control" in prompt.refused else list(_AUTOMATIC_POINTS)
    recorded: list[object] = []
    for given in map(prompt.take, MARKS):
        # A chat request for a model that is not named as Claude keeps the field itself.
        recorded += items(given) or _point_at("request", -1, {"cache_control": given})
    return [
        dict(point)
        for point in map(fields, recorded[:_MAX_POINTS])
        if (point.get("in") in _PLACES or isinstance(point.get("in"), int))
        and isinstance(point.get("index"), int)
    ]


def place_points(points: Sequence[Point], places: Mapping[str | int, Sequence[Block]]) -> None:
    """Put `cache_control` on the blocks of a request, which `places` lists in order.

    A point whose block is not sent moves to the nearest block before it.
    """
    for point in points:
        place = -1 if point["in"] == "request" else point["in"]
        if place not in places:
            continue
        before: list[Block] = []
        for name, blocks in places.items():
            is_inside = name == place and point["index"] >= 0
            before += blocks[: point["index"] + 1] if is_inside else blocks
            if name == place:
                break
        sent = filter(None, reversed(before))
        cacheable = (block for block in sent if block.get("type") not in _UNCACHEABLE)
        next(cacheable, {}).setdefault("cache_control", dump_mark(point))


def dump_mark(point: Point) -> Block:
    """Return the value of `cache_control` for a point."""
    return {"type": "ephemeral", **({"ttl": point["ttl"]} if text(point.get("ttl")) else {})}


def _points_in(place: str | int, blocks: object) -> Iterator[Point]:
    index = -1
    for raw in items(blocks):
        block = fields(raw)
        if "cachePoint" in block:
            opens_message = index < 0 and isinstance(place, int)
            yield from _point_at(int(place) - 1 if opens_message else place, index, block)
            continue
        index += 1
        if "cache_control" in block:
            yield from _point_at(place, index, block)
        elif block.get("type") == "tool_result":
            for inner in items(block.get("content")):
                yield from _point_at(place, index, fields(inner))


def _point_at(place: str | int, index: int, holder: Mapping[str, Any]) -> Iterator[Point]:
    if mark := fields(holder.get("cache_control") or holder.get("cachePoint")):
        ttl = {"ttl": mark["ttl"]} if text(mark.get("ttl")) else {}
        yield {"in": place, "index": index, **ttl}


def _is_point(block: object) -> bool:
    return "cachePoint" in fields(block)


def _unmarked(block: Any) -> Any:
    if "cache_control" not in fields(block):
        return block
    return {name: value for name, value in fields(block).items() if name != "cache_control"}
