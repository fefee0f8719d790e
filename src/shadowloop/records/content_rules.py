"""The settings of the assertions that read what an agent said and passed to its tools."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shadowloop.records.config_table import Table
from shadowloop.records.patterns import check_selective
from shadowloop.records.rule_names import check_rule_name


def _several(given: object) -> object:
    return [given] if isinstance(given, (str, dict)) else given


Pattern = Annotated[str, AfterValidator(check_selective)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_several)]
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_several)]


class Promise(Table):
    """A promise `of` these things, or one that `says` this, `needs` one of these tools first."""

    needs: Names = Field(min_length=1)
    of: Names = ()
    says: Pattern | None = None
    unless: Pattern | None = None
    name: Annotated[str, AfterValidator(check_rule_name)] = "promise"

    @model_validator(mode="after")
    def _of_something(self) -> Self:
        if not self.of and not self.says:
            raise ValueError('give "of", as in of = "refund", or a pattern in "says"')
        return self


class DeclaredClaim(Table):
    """A statement that `says` this claims that one of these tools succeeded."""

    tools: Names = Field(min_length=1)
    says: Pattern


class ContentRules(Table):
    promise: Annotated[tuple[Promise, ...], BeforeValidator(_several)] = ()

    false_success: bool = True
    claims: Annotated[tuple[DeclaredClaim, ...], BeforeValidator(_several)] = ()

    unknown_identifier: bool = True
    identifiers: Patterns = ()
    known_identifiers: Patterns = ()

    lost_fact: bool = True
    key_facts: Patterns = ()

    repeated_write: bool = True
    idempotency_keys: Names = ("*idempoten*", "*dedup*", "client*token", "*request_id", "requestid")
    idempotent_tools: Names = ()

    personal_data: bool = True
    allowed_data: Names = ()
    log_tools: Names = ("log", "log_*", "*_log", "*_logger", "track_event")

    bad_arguments: bool = True
