"""Operators' actions, as a request or a span gives them, to decisions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

import orjson
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from shadowloop.ingest.json_bytes import load_json
from shadowloop.records import attributes
from shadowloop.records.capacity import MIB, MOST_DECIDED_BYTES
from shadowloop.records.decisions import CORRECTION, TIMES, Action, Decision
from shadowloop.records.errors import InputError, TooLarge
from shadowloop.records.validation import explain

_MOST_TIMES = 100
_SPAN_KEYS = {
    attributes.AGENT_NAME: "agent",
    attributes.CASE: "case",
    attributes.TOOL_NAME: "tool",
    attributes.TOOL_ARGUMENTS: "arguments",
    CORRECTION: "correction",
    TIMES: "times",
}


class Entry(BaseModel):
    """One action. `tool` has no default, so that doing nothing is said and never assumed."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True
    )

    agent: Annotated[str, Field(min_length=1)]
    case: Annotated[str, Field(min_length=1)]
    tool: str | None
    arguments: str | None = None
    correction: Annotated[int, Field(ge=0, lt=2**63)] = 0
    times: Annotated[int, Field(ge=1, le=_MOST_TIMES)] = 1

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_the_text_of_an_object(cls, given: object) -> str | None:
        if given is None or given == "":
            return None
        try:
            value = load_json(given.encode()) if isinstance(given, str) else given
            written = orjson.dumps(value).decode()
        except orjson.JSONDecodeError as error:
            raise ValueError(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
        except orjson.JSONEncodeError:
            raise ValueError("the values are nested more than 250 deep") from None
        if not isinstance(value, dict):
            raise ValueError('write a JSON object, as in {"amount": 5}')
        # Text is kept as it came, since parsing rounds a very long number.
        return given if isinstance(given, str) else written

    @model_validator(mode="after")
    def _arguments_have_a_tool(self) -> "Entry":
        if not self.tool and self.arguments not in (None, "{}"):
            raise ValueError('there are arguments, but "tool" is empty')
        if self.size > MIB:
            raise ValueError('the tool and its arguments, "times" over, take more than 1 MiB')
        return self

    @property
    def size(self) -> int:
        return self.times * (len(self.tool or "") + len(self.arguments or ""))

    @property
    def actions(self) -> list[Action]:
        return [Action(self.tool, self.arguments)] * self.times if self.tool else []


def read_entry(document: object, model: type[Entry] = Entry) -> Entry:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def gather(entries: Iterable[Entry]) -> list[Decision]:
    """One decision for each case. Entries that came together all count, equal or not."""
    cases: dict[tuple[str, str, int], list[Action]] = defaultdict(list)
    for entry in entries:
        cases[entry.agent, entry.case, entry.correction] += entry.actions
    return [
        Decision(agent, case, tuple(actions), correction)
        for (agent, case, correction), actions in cases.items()
    ]


def read_request(body: bytes) -> list[Decision]:
    """The body is one entry in JSON, or a list of them."""
    try:
        document = load_json(body)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, list):
        return gather([read_entry(document)])
    entries = []
    for number, each in enumerate(document, start=1):
        try:
            entries.append(read_entry(each))
        except InputError as error:
            raise InputError(f"entry {number} of the list: {error}") from None
    check_decided(sum(entry.size for entry in entries))
    return gather(entries)


def check_decided(size: int) -> None:
    """With `times`, a request's actions can be a hundred times its own size."""
    if size > MOST_DECIDED_BYTES:
        raise TooLarge(f"the request's actions take over {MOST_DECIDED_BYTES // MIB} MiB")


def read_span(span: Span) -> Decision:
    given = {
        _SPAN_KEYS[pair.key]: pair.value.int_value
        if pair.value.HasField("int_value")
        else pair.value.string_value
        for pair in span.attributes
        if pair.key in _SPAN_KEYS
    }
    return gather([read_entry(given)])[0]
