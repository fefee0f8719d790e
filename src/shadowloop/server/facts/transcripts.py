"""The schema of one line of a transcript file: a chat in the format of OpenAI's messages."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from shadowloop.records.errors import InputError
from shadowloop.records.runs import Source
from shadowloop.records.tables import explain
from shadowloop.server.config.store import MAX_MESSAGES

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _in_range(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 2200:
        raise ValueError("the time must lie between 1970 and 2200")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


_Time = Annotated[datetime, AfterValidator(_in_range)]
_TIME: TypeAdapter[datetime] = TypeAdapter(_Time)


def parse_time_ns(value: object) -> int | None:
    """Return a time given in ISO 8601 or as Unix time, or None if none is given."""
    try:
        return _as_ns(_TIME.validate_python(value)) if value else None
    except ValidationError as error:
        raise InputError(f'"timestamp": {explain(error)}') from None


def _as_ns(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def _label_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


class _LenientModel(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, raw: object) -> object:
        """Accept keys in any letter case, and take an empty optional value for an absent one."""
        if not isinstance(raw, dict):
            return raw
        tidied = {key.strip().lower(): value for key, value in raw.items()}
        return {key: value for key, value in tidied.items() if value != "" or key == "content"}


class TranscriptFunction(_LenientModel):
    """The name and the arguments of a tool call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class TranscriptCall(_LenientModel):
    """A tool call in an assistant's message."""

    id: str | None = None
    function: TranscriptFunction


class TranscriptMessage(_LenientModel):
    """One message. Its `timestamp` says when it was complete."""

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        BeforeValidator(_lower_case),
    ]
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[TranscriptCall] | None = None
    function_call: TranscriptFunction | None = None
    tool_call_id: str | None = None
    is_error: bool | None = None
    usage: dict[str, Any] | None = None
    finish_reason: str | None = None
    timestamp: _Time | None = None

    @property
    def time_ns(self) -> int | None:
        return None if self.timestamp is None else _as_ns(self.timestamp)


class Transcript(_LenientModel):
    """An imported chat, which becomes one run."""

    messages: Annotated[list[TranscriptMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    agent: str | None = None
    version: str | None = None
    case: str | None = None
    trial: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    success: bool | None = None
    source: Annotated[Source | None, BeforeValidator(_lower_case)] = None
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    labels: dict[str, Annotated[str | None, BeforeValidator(_label_text)]] | None = None
