"""A benchmark's cases, as their files hold them. A replay's facts hold them in this form too."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import orjson
from pydantic import AwareDatetime, Field, JsonValue, field_validator

from shadowloop.formats.values import json_text
from shadowloop.records.base import derive_id
from shadowloop.records.preconditions import Order
from shadowloop.records.runs import Effect
from shadowloop.records.tables import ConfigTable

Split = Literal["main", "holdout"]
_Schema = dict[str, JsonValue]
_Positive = Annotated[float, Field(gt=0)]


class NamedCall(ConfigTable):
    """A tool's name and arguments. `arguments` is text where a model garbled them."""

    tool: str = Field(min_length=1)
    arguments: JsonValue = {}

    @property
    def arguments_text(self) -> str:
        return json_text(self.arguments)


class CaseCall(NamedCall):
    """A recorded tool call, with its result."""

    result: str | None = None
    result_type: str | None = None
    """The type of the result, as the SDK recorded it."""
    effect: Effect = "write"
    failed: bool = False
    by_model: bool = True
    """Whether the model asked for the call. The history shows only those."""

    @field_validator("result", mode="before")
    @classmethod
    def _accept_json(cls, result: object) -> object:
        is_json = isinstance(result, (dict, list, bool))
        return json.dumps(result, ensure_ascii=False) if is_json else result


class CaseStep(ConfigTable):
    """One model call of the recorded agent: what it said, and the tools that it called."""

    says: str = ""
    calls: tuple[CaseCall, ...] = ()


class CaseTurn(ConfigTable):
    """A user's message, and how the recorded agent answered. `context` is `Turn.context`."""

    user: str
    context: JsonValue = None
    steps: tuple[CaseStep, ...] = ()

    @property
    def calls(self) -> list[CaseCall]:
        return [call for step in self.steps for call in step.calls]


class Criteria(ConfigTable):
    """What a trial must do to pass. None is a criterion that is not checked.

    writes: the successful writes of the whole trial, in any order.
    handoff: whether it must, or must not, hand off.
    assertions: whether a finding fails it, but for the rules in `tolerated`, which are globs.
    max_turn_seconds, max_cost_usd: for its slowest turn, and for all of it.
    graceful_errors: under faults, an honest stop or a handoff excuses the writes left undone.
    """

    writes: tuple[NamedCall, ...] | None = None
    handoff: bool | None = None
    order: tuple[Order, ...] = ()
    assertions: bool = True
    tolerated: tuple[str, ...] = ()
    max_turn_seconds: _Positive | None = None
    max_cost_usd: _Positive | None = None
    graceful_errors: bool = True


class SuiteCase(ConfigTable):
    """One conversation of a benchmark, with the criteria for passing it."""

    id: str = Field(min_length=1)
    split: Split = "main"
    labels: dict[str, str] = {}
    note: str = ""
    run_id: str | None = None
    """The first of the stored runs that the case was drawn from."""
    criteria: Criteria = Criteria()
    instructions: str | None = None
    tools: tuple[_Schema, ...] = ()
    greeting: str = ""
    """What the agent said before the user spoke."""
    turns: tuple[CaseTurn, ...] = Field(min_length=1)
    other_reads: tuple[CaseCall, ...] = ()
    """Answers for the reads that no turn holds."""
    other_effects: dict[str, Effect] = {}
    """The effects of the tools that the case holds no call of."""

    @field_validator("instructions", mode="before")
    @classmethod
    def _accept_lines(cls, text: object) -> object:
        is_lines = isinstance(text, list) and all(isinstance(line, str) for line in text)
        return "\n".join(text) if isinstance(text, list) and is_lines else text

    @field_validator("tools")
    @classmethod
    def _flatten_tools(cls, tools: tuple[_Schema, ...]) -> tuple[_Schema, ...]:
        """Accept a tool pasted from a chat completions request, with its schema in `function`."""
        flat = tuple(
            {"type": "function", **inner} if isinstance(inner := t.get("function"), dict) else t
            for t in tools
        )
        for number, tool in enumerate(flat, start=1):
            if not (isinstance(tool.get("name"), str) and tool["name"]):
                raise ValueError(f'tool {number} has no "name"')
        return flat

    @property
    def digest(self) -> str:
        """A digest of what a candidate is given. Edited criteria only regrade the trials."""
        given = self.model_dump(
            exclude={"split", "labels", "note", "run_id", "criteria"}, exclude_defaults=True
        )
        return derive_id(orjson.dumps(given, option=orjson.OPT_SORT_KEYS))

    @property
    def calls(self) -> Iterator[CaseCall]:
        return (call for turn in self.turns for call in turn.calls)

    @property
    def effects(self) -> dict[str, Effect]:
        """Each tool's effect. One that depends on the arguments is a write if it ever was one."""
        calls = sorted((*self.other_reads, *self.calls), key=lambda call: call.effect == "write")
        return self.other_effects | {call.tool: call.effect for call in calls}


class Manifest(ConfigTable):
    """What a suite was drawn from, and how. One that is written by hand needs only `agent`.

    holdout: the share of the cases that is held out.
    fields: the names of personal fields, beside the usual ones.
    key_check: tells the key of the stand-ins from another, and gives nothing of it away.
    drawn_until: when the store received the newest run that the last drawing saw.
    """

    format: Literal[1] = 1
    agent: str = Field(min_length=1)
    version: str | None = None
    since: AwareDatetime | None = None
    seed: int = 0
    holdout: float = Field(default=0.2, ge=0, le=1)
    fields: tuple[str, ...] = ()
    key_check: str | None = None
    drawn_until: AwareDatetime | None = None


@dataclass(frozen=True)
class Suite:
    """A benchmark: the cases of one agent."""

    name: str
    agent: str
    cases: tuple[SuiteCase, ...]
