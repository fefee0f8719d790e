"""Which faults a replay injects, and at what rates."""

import dataclasses
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from shadowloop.records.config_table import FunctionName, Table, refuse_unknown_keys
from shadowloop.records.faults import KINDS, Fault, FaultKind

_KEYS = [field.name for field in dataclasses.fields(Fault)]


def _as_text(kind: object) -> object:
    return str(kind) if isinstance(kind, int) else kind


def _fault_table(table: object) -> object:
    refuse_unknown_keys(table, _KEYS)
    if not isinstance(table, dict):
        return table
    if not isinstance(table.get("error", ""), str):
        raise ValueError('error must be module:name, as in "shop.api:ApiError"')
    return {key: _as_text(value) if key == "kind" else value for key, value in table.items()}


def _several(given: object) -> object:
    return [given] if isinstance(given, (str, int, float, dict)) else given


_Several = BeforeValidator(_several)
_Rate = Annotated[float, Field(gt=0, le=1)]
_Kind = Annotated[FaultKind, BeforeValidator(_as_text)]
_Faults = Annotated[
    tuple[Annotated[Fault, BeforeValidator(_fault_table)], ...], _Several, Field(min_length=1)
]


class FaultSettings(Table):
    """Each of `rates` is a condition, in which that share of the calls of `tools` gets one of
    `kinds`. Each of `named` is a condition too.

    `errors` is by kind. It and `raises` are for the faults that do not say otherwise.
    """

    rates: Annotated[tuple[_Rate, ...], _Several] = (0.1, 0.25, 0.5)
    kinds: Annotated[tuple[_Kind, ...], _Several, Field(min_length=1)] = KINDS
    tools: Annotated[str, Field(min_length=1)] = "*"
    named: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], _Faults] = {}
    errors: dict[FaultKind, FunctionName] = {}
    raises: bool = True

    @model_validator(mode="after")
    def _some_condition(self) -> Self:
        if not self.rates and not self.named:
            raise ValueError('with no "rates", give at least one fault under "named"')
        return self
