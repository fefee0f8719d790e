"""Deal work into shares, so that traces which belong together go to one worker."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

_LARGEST_SHARE_BYTES = 4 * 2**20
_SMALLEST_SHARE_BYTES = 128 * 2**10  # below this, sending a share costs more than its work
_SHARES_PER_THREAD = 2  # so that workers end at about the same time


def linked(keys: Mapping[str, Collection[str]]) -> Iterator[list[str]]:
    """The sets of traces that a chain of shared keys joins. `keys` has each trace's."""
    holders = defaultdict(list)
    for trace_id, own in keys.items():
        for key in own:
            holders[key].append(trace_id)
    seen: set[str] = set()
    for first in keys:
        members, waiting = [], [first]
        while waiting:
            trace_id = waiting.pop()
            if trace_id not in seen:
                seen.add(trace_id)
                members.append(trace_id)
                waiting += (other for key in keys[trace_id] for other in holders.pop(key, ()))
        if members:
            yield members


def deal(items: Sequence[T], size_of: Callable[[T], int], threads: int) -> Iterator[list[T]]:
    """Neighbours stay together, since they often are of one conversation."""
    sizes = list(map(size_of, items))
    even = sum(sizes) / (threads * _SHARES_PER_THREAD)
    full = min(max(even, _SMALLEST_SHARE_BYTES), _LARGEST_SHARE_BYTES)
    share: list[T] = []
    held = 0
    for item, size in zip(items, sizes, strict=True):
        share.append(item)
        held += size
        if held >= full:
            yield share
            share, held = [], 0
    if share:
        yield share
