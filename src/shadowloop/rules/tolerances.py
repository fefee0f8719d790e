"""Whether two calls' arguments are equal, once numbers may be a little apart."""

from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from shadowloop.records.config import Agent, Tolerance
from shadowloop.rules.arguments import matches
from shadowloop.rules.matching import MOST_LOOSE_PAIRS, unpaired


def is_close(theirs: Any, ours: Any, path: str, agent: Agent) -> bool:
    """`path` is the tool's name and the keys down to these values, with dots between."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs.keys() == ours.keys() and all(
            is_close(theirs[key], ours[key], f"{path}.{key}", agent) for key in theirs
        )
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and _has_close_items(theirs, ours, path, agent)
    if not (_is_number(theirs) and _is_number(ours)):
        return type(theirs) is type(ours) and bool(theirs == ours)
    tolerance = _tolerance(path, agent)
    # In decimal, since 10.01 - 10.00 must not come out above 0.01.
    allowed = _exact(tolerance.absolute) + _exact(tolerance.share) * abs(_exact(theirs))
    return abs(_exact(theirs) - _exact(ours)) <= allowed


def _has_close_items(theirs: list[Any], ours: list[Any], path: str, agent: Agent) -> bool:
    def fits(one: Any, other: Any) -> bool:
        return is_close(one, other, path, agent)

    if matches(path, agent.unordered_arguments) and len(theirs) ** 2 <= MOST_LOOSE_PAIRS:
        # They come sorted as text, which does not line them up: there 10.0 is before 9.99.
        return unpaired(theirs, ours, fits) == ([], [])
    return all(map(fits, theirs, ours))


def _tolerance(path: str, agent: Agent) -> Tolerance:
    """The glob that spells out the most counts, so a wide default hides no narrower one."""
    globs = [glob for glob in agent.tolerances if fnmatchcase(path, glob)]
    if not globs:
        return Tolerance()
    return agent.tolerances[max(globs, key=lambda glob: (len(glob.replace("*", "")), glob))]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and Decimal(str(value)).is_finite()


def _exact(number: float) -> Decimal:
    return Decimal(str(number))
