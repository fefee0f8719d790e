"""The assertions that an agent's runs are held to."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from shadowloop.records.config_table import FunctionName, refuse_unknown_keys
from shadowloop.records.content_rules import ContentRules
from shadowloop.records.judged_rules import JudgedRules
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.rule_names import check_rule_name

_PRECONDITIONS = {"order": Order, "confirmation": Confirmation}


@dataclasses.dataclass(frozen=True)
class OwnAssertion:
    """The user's function, and a digest of its code."""

    name: str
    function: Callable[[Any], object]
    code: str


class Assertions(ContentRules):
    order: tuple[Order, ...] = ()
    confirmation: tuple[Confirmation, ...] = ()
    python: tuple[FunctionName, ...] = ()
    judged: JudgedRules | None = None

    loaded: tuple[OwnAssertion, ...] = Field(default=(), exclude=True)

    @field_validator("order", "confirmation", "python", mode="before")
    @classmethod
    def _one_or_several(cls, given: object, known: ValidationInfo) -> object:
        several = [given] if isinstance(given, (dict, str)) else given
        if (kind := _PRECONDITIONS.get(known.field_name or "")) and isinstance(several, list):
            for table in several:
                refuse_unknown_keys(table, [field.name for field in dataclasses.fields(kind)])
        return several

    @field_validator("python")
    @classmethod
    def _named_as_rules(cls, functions: tuple[str, ...]) -> tuple[str, ...]:
        for function in functions:
            check_rule_name(function.partition(":")[2])
        return functions
