"""Which of the names that clients send become labels. All others are counted under `OTHER`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Kind = Literal["agent", "version", "tool", "rule"]

OTHER = "(other)"
LONGEST = 100  # characters
MOST: Mapping[Kind, int] = {"agent": 50, "version": 20, "tool": 100, "rule": 50}
_IDLE_US = 24 * 3600 * 10**6


class Name(NamedTuple):
    """`agent` is the one that it belongs to, and empty for an agent."""

    kind: Kind
    agent: str
    name: str


Admitted = Mapping[Name, int]  # the label holds for runs received after this time, in µs
Seen = Mapping[Name, int]  # when it was last received, in µs; the most deserving first


def admit(admitted: Admitted, seen: Seen, counted_until_us: int) -> dict[Name, int]:
    """No name loses its place, since its runs would then make `OTHER` jump.

    Versions come and go, so one that is idle does not count against the cap. The runs that a
    latecomer already had under `OTHER` stay there.
    """
    after = dict(admitted)
    taken = {group: len(names) for group, names in _grouped(admitted).items()}
    for (kind, agent), names in _grouped(seen).items():
        newest_us = max(seen[name] for name in names)
        recent = {name for name in names if newest_us - seen[name] < _IDLE_US}
        held, active = taken.get((kind, agent), 0), len(recent & after.keys())
        for name in (name for name in names if name not in after):
            if held < MOST[kind]:
                after[name] = 0
            elif kind == "version" and name in recent and active < MOST[kind]:
                after[name] = counted_until_us
            else:
                continue
            held, active = held + 1, active + (name in recent)
    return after


def retired_versions(admitted: Admitted, seen: Seen) -> set[tuple[str, str]]:
    """Each agent's versions but for its latest, which are all that is shown."""
    versions = _grouped(name for name in admitted if name.kind == "version")
    return {
        (name.agent, name.name)
        for names in versions.values()
        for name in sorted(names, key=lambda name: -seen.get(name, 0))[MOST["version"] :]
    }


def agents_in(admitted: Admitted) -> list[str]:
    return [name.name for name in admitted if name.kind == "agent"]


def _grouped(names: Iterable[Name]) -> Mapping[tuple[Kind, str], Sequence[Name]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.kind, name.agent].append(name)
    return groups
