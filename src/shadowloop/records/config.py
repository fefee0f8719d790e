"""The configuration: every judgement that is applied to the store's facts."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import orjson
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from shadowloop.records.errors import InputError
from shadowloop.records.formats.values import fields
from shadowloop.records.ids import derive_id
from shadowloop.records.limits import LIMIT_NAMES, Limits
from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.records.validation import explain

DEFAULTS = "*"
OPENAI_URL = "https://api.openai.com/v1"
_SET_BY_THE_MIRROR = (
    *("model", "messages", "input", "tools", "stream", "stream_options", "store", "n"),
    *("previous_response_id", "conversation", "background"),
)


def _refuse_unknown_keys(table: object, known: Collection[str]) -> None:
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            near = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f'did you mean "{near[0]}"?' if near else f"the keys are {', '.join(known)}"
            raise ValueError(f'unknown key "{key}"; {advice}')


def _keys_of(record: type) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, table: object) -> object:
        _refuse_unknown_keys(table, list(cls.model_fields))
        return table


class Candidate(_Table):
    """A model that is asked each recorded step's question."""

    model: str = Field(min_length=1)
    base_url: str = OPENAI_URL
    api: Literal["chat", "responses"] = "chat"
    api_key_env: str | None = None
    system_prompt: str | None = None
    parameters: dict[str, JsonValue] = {}
    drop_parameters: tuple[str, ...] = ()
    sample: float = Field(default=1.0, ge=0, le=1)
    only: dict[str, tuple[str, ...]] = {}
    only_nodes: tuple[str, ...] = ()
    only_models: tuple[str, ...] = ()
    budget_usd_per_day: Annotated[float, Field(ge=0)] | None = None
    concurrency: int = Field(default=8, ge=1, le=1000)
    timeout_s: float = Field(default=60.0, gt=0)
    retries: int = Field(default=2, ge=0, le=10)

    @field_validator("base_url")
    @classmethod
    def _http_address(cls, url: str) -> str:
        address = urlsplit(url := url.strip())
        if not url.isprintable() or " " in url:
            raise ValueError("an address holds no spaces or line breaks")
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("expected an address that starts with http:// or https://")
        return url.rstrip("/")

    @field_validator("parameters")
    @classmethod
    def _not_the_question(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in _SET_BY_THE_MIRROR:
            if name in parameters:
                raise ValueError(f'"{name}" is set by the mirror and cannot be a parameter')
        return parameters

    @field_validator("only", mode="before")
    @classmethod
    def _one_value_or_several(cls, only: object) -> object:
        if not isinstance(only, dict):
            return only
        lists = {key: value if isinstance(value, list) else [value] for key, value in only.items()}
        return {
            key: [str(value).lower() if isinstance(value, bool) else value for value in values]
            for key, values in lists.items()
        }

    @property
    def definition(self) -> str:
        """A digest of what decides the answers. Editing any of it starts a new test."""
        deciding = {"model", "base_url", "api", "system_prompt", "parameters", "drop_parameters"}
        deciding |= {"only_nodes", "only_models"}
        # Less the defaults, so that a key which a later release adds restarts nobody's test.
        chosen = self.model_dump(include=deciding, exclude_defaults=True)
        return derive_id(orjson.dumps(chosen, option=orjson.OPT_SORT_KEYS))


class Agent(_Table):
    reference: str | None = None
    read_tools: tuple[str, ...] = ()
    handoff_tools: tuple[str, ...] = ()
    error_pattern: re.Pattern[str] | None = None
    ignore_arguments: tuple[str, ...] = ()
    unordered_arguments: tuple[str, ...] = ()
    breaker: Limits = Limits()
    candidates: dict[str, Candidate] = {}

    @field_validator("breaker", mode="before")
    @classmethod
    def _false_switches_off(cls, table: object) -> object:
        """TOML has no null, so `max_steps = false` stands for None."""
        _refuse_unknown_keys(table, LIMIT_NAMES)
        if not isinstance(table, dict):
            return table
        return {key: None if value is False else value for key, value in table.items()}

    @field_validator("ignore_arguments", "unordered_arguments")
    @classmethod
    def _tool_and_argument(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if "." not in pattern:
                raise ValueError(f'write tool.argument, as in "*.{pattern}"')
        return patterns


_UNCONFIGURED = Agent()


class Attributes(_Table):
    """The span or resource attributes that hold these, where the instrumentation has its own."""

    agent: str | None = None
    version: str | None = None
    conversation: str | None = None


class Config(_Table):
    attributes: Attributes = Attributes()
    prices: dict[str, Price] = {}
    privacy: Privacy = Privacy()
    agents: dict[str, Agent] = {}

    @field_validator("privacy", mode="before")
    @classmethod
    def _known_privacy_keys(cls, table: object) -> object:
        _refuse_unknown_keys(table, _keys_of(Privacy))
        return table

    @field_validator("prices", mode="before")
    @classmethod
    def _known_price_keys(cls, prices: object) -> object:
        for table in fields(prices).values():
            _refuse_unknown_keys(table, _keys_of(Price))
        return prices

    def agent(self, name: str) -> Agent:
        return self.agents.get(name) or self.agents.get(DEFAULTS, _UNCONFIGURED)

    @property
    def judgement(self) -> str:
        """A digest of the part that the derived tables depend on."""
        judging = self.model_dump(mode="json", exclude={"agents": {"__all__": {"candidates"}}})
        agents = judging["agents"]
        defaults = agents.pop(
            DEFAULTS, _UNCONFIGURED.model_dump(mode="json", exclude={"candidates"})
        )
        own = {name: agent for name, agent in agents.items() if agent != defaults}
        return derive_id(
            orjson.dumps(
                [defaults, own, judging["attributes"], list(judging["prices"].items())],
                option=orjson.OPT_SORT_KEYS,
            )
        )


def parse_config(table: Mapping[str, Any], name: str = "the configuration") -> Config:
    """Check a parsed TOML document, and lay each agent's table over `[agents."*"]`."""
    agents = table.get("agents")
    if isinstance(agents, dict) and isinstance(defaults := agents.get(DEFAULTS), dict):
        # The defaults come first, so that a mistake in them is reported as theirs.
        merged = {agent: _overlay(defaults, own) for agent, own in agents.items()}
        table = {**table, "agents": {DEFAULTS: defaults, **merged}}
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error)}") from None


def _overlay(below: object, above: object) -> object:
    if not isinstance(below, dict) or not isinstance(above, dict):
        return above
    return {**below, **{key: _overlay(below.get(key), value) for key, value in above.items()}}
