"""The base class of configuration tables, and the wording of their errors."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_PORTS = {"http": 80, "https": 443}

_LOGIN_OR_QUERY = re.compile(r"(?<=//).*(?=@)|(?<=\?)\w[\w-]*=.*", re.DOTALL)
_IN_PLAIN_WORDS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "tuple_type": "Input should be a list",
}


def refuse_unknown_keys(table: object, known: Collection[str]) -> None:
    """Raise `ValueError` for a key that is not known, and suggest the nearest one."""
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            near = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f'did you mean "{near[0]}"?' if near else f"the keys are {', '.join(known)}"
            raise ValueError(f'unknown key "{key}"; {advice}')


class ConfigTable(BaseModel):
    """Base class for a table of the configuration. It is frozen, and refuses unknown keys.

    A field with `exclude=True` is filled in by the code that loads the file, and is not a key.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, table: object) -> object:
        keys = [name for name, field in cls.model_fields.items() if not field.exclude]
        refuse_unknown_keys(table, keys)
        return table


def origin(url: str) -> tuple[str, str | None, int | None] | None:
    """Return the scheme, host and port of an address, or None if it cannot be read."""
    try:
        address = urlsplit(url.strip())
        return address.scheme, address.hostname, address.port or DEFAULT_PORTS.get(address.scheme)
    except ValueError:
        return None


def _http_address(url: str) -> str:
    address = urlsplit(url := url.strip())
    if not url.isprintable() or " " in url:
        raise ValueError("an address holds no spaces or line breaks")
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ValueError("expected an address that starts with http:// or https://")
    return url if address.query else url.rstrip("/")


def _function_name(name: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name := name.strip()):
        raise ValueError('write module:function, as in "support.v2:shadow_entry"')
    return name


Address = Annotated[str, AfterValidator(_http_address)]
FunctionName = Annotated[str, AfterValidator(_function_name)]


def explain(error: ValidationError) -> str:
    """Return pydantic's first complaint as one line, without the secrets that an address holds."""
    problem = error.errors(include_url=False)[0]
    place = _path(problem["loc"])
    if problem["type"] == "missing":
        return f'"{place}" is missing'
    cause = problem["msg"].removeprefix("Value error, ")
    cause = _IN_PLAIN_WORDS.get(problem["type"], cause)
    if isinstance(problem["input"], (str, int, float)):
        found = _LOGIN_OR_QUERY.sub("...", str(problem["input"])[:1000])  # It may be an address.
        cause += f" (found {found[:60]!r})"
    return f'"{place}": {cause}' if place else cause


def _path(location: tuple[int | str, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).removeprefix(".")
