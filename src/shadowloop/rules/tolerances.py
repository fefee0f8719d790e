"""Whether two calls' arguments are equal, once numbers may be a little apart."""

from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from shadowloop.records.config import Agent
from shadowloop.rules.arguments import matches


def is_close(theirs: Any, ours: Any, path: str, agent: Agent) -> bool:
    """`path` is the tool's name and the keys down to these values, with dots between."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs.keys() == ours.keys() and all(
            is_close(theirs[key], ours[key], f"{path}.{key}", agent) for key in theirs
        )
    if isinstance(theirs, list) and isinstance(ours, list):
        if matches(path, agent.unordered_arguments) and all(map(_is_number, theirs + ours)):
            theirs, ours = sorted(theirs), sorted(ours)  # as text, 10.0 comes before 9.99
        return len(theirs) == len(ours) and all(
            is_close(one, other, path, agent) for one, other in zip(theirs, ours, strict=True)
        )
    if not (_is_number(theirs) and _is_number(ours)):
        return type(theirs) is type(ours) and bool(theirs == ours)
    tolerances = (each for glob, each in agent.tolerances.items() if fnmatchcase(path, glob))
    tolerance = next(tolerances, None)
    if tolerance is None:
        return bool(theirs == ours)
    # In decimal, since 10.01 - 10.00 must not come out above 0.01.
    allowed = _exact(tolerance.absolute) + _exact(tolerance.share) * abs(_exact(theirs))
    return abs(_exact(theirs) - _exact(ours)) <= allowed


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and Decimal(str(value)).is_finite()


def _exact(number: float) -> Decimal:
    return Decimal(str(number))
