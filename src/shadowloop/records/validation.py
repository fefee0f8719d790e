"""Pydantic's findings as one sentence that names the place."""

import re

from pydantic import ValidationError

_LOGIN_OR_QUERY = re.compile(r"(?<=//).*(?=@)|(?<=\?)\w[\w-]*=.*", re.DOTALL)
_IN_PLAIN_WORDS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "tuple_type": "Input should be a list",
}


def explain(error: ValidationError) -> str:
    problem = error.errors(include_url=False)[0]
    place = _path(problem["loc"])
    if problem["type"] == "missing":
        return f'"{place}" is missing'
    cause = problem["msg"].removeprefix("Value error, ")
    cause = _IN_PLAIN_WORDS.get(problem["type"], cause)
    if isinstance(problem["input"], (str, int, float)):
        found = _LOGIN_OR_QUERY.sub("...", str(problem["input"])[:1000])  # of an address
        cause += f" (found {found[:60]!r})"
    return f'"{place}": {cause}' if place else cause


def _path(location: tuple[int | str, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).removeprefix(".")
