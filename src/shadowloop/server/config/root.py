"""The configuration: every judgement that is applied to the store's facts."""

import dataclasses
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import orjson
from pydantic import (
    AfterValidator,
    AliasPath,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from shadowloop.formats.values import fields
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.limits import LIMIT_NAMES, Limits
from shadowloop.records.matching import Comparator, Tolerance
from shadowloop.records.prices import Price, table_name
from shadowloop.records.privacy import Privacy
from shadowloop.records.settings import check_pattern
from shadowloop.records.tables import ConfigTable, FunctionName, explain, refuse_unknown_keys
from shadowloop.server.config.alerts import AlertSettings
from shadowloop.server.config.analysis import DriftSettings, GateLimits
from shadowloop.server.config.assertions import AssertionSettings
from shadowloop.server.config.candidates import (
    AS_RECORDED,
    DEFAULT_JUDGE_DEFINITION,
    Candidate,
    Judge,
)
from shadowloop.server.config.demo import DEMO_AGENT, DEMO_TABLE
from shadowloop.server.config.replay import ReplaySettings
from shadowloop.server.config.store import StoreSettings

DEFAULTS = "*"
_NOT_JUDGING = {"candidates", "control", "gate", "judge", "drift", "replay", "failure_cost_usd"}
_SHARED_WITH_THE_CONTROL = ("allow", "env", "live_reads")


class AgentConfig(ConfigTable):
    reference: str | None = None
    read_tools: tuple[str, ...] = ()
    handoff_tools: tuple[str, ...] = ()
    error_pattern: Annotated[str, AfterValidator(check_pattern)] | None = None
    ignore_arguments: tuple[str, ...] = ()
    unordered_arguments: tuple[str, ...] = ()
    tolerances: dict[str, Tolerance] = {}
    comparator: FunctionName | None = None
    judge: Judge | None = None
    breaker: Limits = Limits()
    assertions: AssertionSettings = AssertionSettings()
    candidates: dict[str, Candidate] = {}
    control: tuple[Candidate, ...] = ()
    gate: GateLimits = GateLimits()
    drift: DriftSettings = DriftSettings()
    replay: ReplaySettings = ReplaySettings()
    failure_cost_usd: float | None = Field(default=None, ge=0)

    loaded_comparator: Comparator | None = Field(default=None, exclude=True)
    is_control_off: bool = Field(default=False, exclude=True, validation_alias=AliasPath("control"))
    is_judge_off: bool = Field(default=False, exclude=True, validation_alias=AliasPath("judge"))

    @property
    def idempotency_keys(self) -> tuple[str, ...]:
        return self.assertions.idempotency_keys

    @property
    def idempotent_tools(self) -> tuple[str, ...]:
        return self.assertions.idempotent_tools

    def control_for(self, name: str) -> Candidate | None:
        """Return a candidate's control: the one configured for its mode, or else the default."""
        candidate = self.candidates.get(name)
        if candidate is None:
            return None
        configured = next((each for each in self.control if each.mode == candidate.mode), None)
        return configured or (None if self.is_control_off else candidate.default_control)

    @property
    def reply_judges(self) -> dict[str | None, Judge]:
        """The configured judge under None, or else a default one under each payer's name."""
        if self.judge or self.is_judge_off:
            return {None: self.judge} if self.judge else {}
        judges = {name: each.default_judge for name, each in self.candidates.items()}
        return {name: judge for name, judge in judges.items() if judge}

    @property
    def judge_definition(self) -> str | None:
        """The `definition` of the reply verdicts that count, or None where the judge is off."""
        if self.judge:
            return self.judge.definition
        return None if self.is_judge_off else DEFAULT_JUDGE_DEFINITION

    @field_validator("is_control_off", "is_judge_off", mode="before")
    @classmethod
    def _is_written_false(cls, value: object) -> bool:
        return any(each is False for each in (value if isinstance(value, list) else [value]))

    @field_validator("judge", mode="before")
    @classmethod
    def _true_or_false_configures_none(cls, judge: object) -> object:
        return None if isinstance(judge, bool) else judge

    @field_validator("breaker", mode="before")
    @classmethod
    def _false_switches_off(cls, table: object) -> object:
        """TOML has no null, so `max_steps = false` stands for None."""
        refuse_unknown_keys(table, LIMIT_NAMES)
        if not isinstance(table, dict):
            return table
        return {key: None if value is False else value for key, value in table.items()}

    @field_validator("tolerances", mode="before")
    @classmethod
    def _amounts_or_percentages(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        return {path: _tolerance(path, amount) for path, amount in _dotted(table).items()}

    @field_validator("ignore_arguments", "unordered_arguments", "tolerances")
    @classmethod
    def _tool_and_argument(cls, patterns: Any) -> Any:
        for pattern in patterns:
            if "." not in pattern:
                raise ValueError(f'write tool.argument, as in "*.{pattern}"')
        return patterns

    @field_validator("control", mode="before")
    @classmethod
    def _as_candidates(cls, control: object, known: ValidationInfo) -> object:
        controls = control if isinstance(control, list) else [control]
        peers = list(known.data.get("candidates", {}).values())
        return [_control_table(each, peers) for each in controls if each is not False]

    @field_validator("control")
    @classmethod
    def _one_in_each_mode(cls, controls: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
        if len({control.mode for control in controls}) < len(controls):
            raise ValueError("give at most one control for step mode and one for run mode")
        return controls


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads a key such as refund.amount, without quotes, as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _tolerance(path: str, amount: object) -> Tolerance:
    found = re.fullmatch(r"((?:\d*\.)?\d+(?:e[-+]?\d\d?)?)\s*(%?)", str(amount).strip())
    if found is None:
        raise ValueError(f'"{path}" takes an amount, as in 0.01, or a share, as in "2%"')
    number = Decimal(found[1])  # as a float, 0.7 / 100 is less than 0.007
    return Tolerance(share=float(number / 100)) if found[2] else Tolerance(float(number))


def _control_table(control: object, peers: list[Candidate]) -> object:
    """It is given what the candidates of its mode are, unless its own table says otherwise."""
    table = {} if control is True else {"entry": control} if isinstance(control, str) else control
    if not isinstance(table, dict):
        return table
    if table.keys() & {"sample", "only"}:
        raise ValueError("the control takes the runs that the candidates take")
    mode = "run" if table.keys() & {"entry", "url"} else "step"
    peers = [peer for peer in peers if peer.mode == mode]
    shared: dict[str, Any] = {"model": AS_RECORDED} if mode == "step" else {}
    if peers:
        shared["budget_usd_per_day"] = sum(peer.budget_usd_per_day for peer in peers)
    if "entry" in table:
        for key in _SHARED_WITH_THE_CONTROL:
            shared[key] = sorted({each for peer in peers for each in getattr(peer, key)})
        shared["stand_ins"] = {
            tool: each for peer in peers for tool, each in peer.stand_ins.items()
        }
    return {**shared, **table}


_UNCONFIGURED = AgentConfig()
_DEMO = AgentConfig.model_validate(DEMO_TABLE)


class AttributeNames(ConfigTable):
    """The span or resource attributes that hold these, where the instrumentation has its own."""

    agent: str | None = None
    version: str | None = None
    conversation: str | None = None
    user: str | None = None


class Config(ConfigTable):
    attributes: AttributeNames = AttributeNames()
    prices: dict[str, Price] = {}
    privacy: Privacy = Privacy()
    alerts: AlertSettings = AlertSettings()
    store: StoreSettings = StoreSettings()
    agents: dict[str, AgentConfig] = {}

    folder: Path | None = Field(default=None, exclude=True)  # where the user's code is found

    @field_validator("privacy", mode="before")
    @classmethod
    def _known_privacy_keys(cls, table: object) -> object:
        refuse_unknown_keys(table, _keys_of(Privacy))
        return table

    @field_validator("prices", mode="before")
    @classmethod
    def _known_price_keys(cls, prices: object) -> object:
        for table in fields(prices).values():
            refuse_unknown_keys(table, _keys_of(Price))
        return prices

    def agent(self, name: str) -> AgentConfig:
        return self.agents.get(name) or self._without_table(name)

    def budget_setting(self, agent: str, *keys: str) -> str:
        """Return the words that tell where the budget of one of an agent's tables is set."""
        table = table_name("agents", agent if agent in self.agents else DEFAULTS, *keys)
        return f"set budget_usd_per_day under {table}"

    def _without_table(self, name: str) -> AgentConfig:
        """`[agents."*"]` is for the user's agents, so the demo's does not get its candidates."""
        return _DEMO if name == DEMO_AGENT else self.agents.get(DEFAULTS, _UNCONFIGURED)

    @property
    def judgement(self) -> str:
        """A digest of the part that the derived tables depend on."""
        defaults = _judging(self.agent(DEFAULTS))
        agents = {name: _judging(agent) for name, agent in self.agents.items()}
        own = {
            name: agent
            for name, agent in agents.items()
            if agent != _judging(self._without_table(name))
        }
        judging = [defaults, own, self.attributes.model_dump(), list(self.prices.items())]
        return derive_id(orjson.dumps(judging, option=orjson.OPT_SORT_KEYS))


def _judging(agent: AgentConfig) -> dict[str, Any]:
    assertions = agent.assertions
    code = (agent.loaded_comparator, *assertions.loaded)
    return {
        **agent.model_dump(mode="json", exclude=_NOT_JUDGING),
        "assertions": assertions.model_dump(mode="json", exclude={"judged"}),
        "code": [each.code for each in code if each],
        "judges": [agent.judge_definition, assertions.judged and assertions.judged.definition],
    }


def _keys_of(record: type) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def parse_config(table: Mapping[str, Any], name: str = "the configuration") -> Config:
    """Check a parsed TOML document, and lay each agent's table over `[agents."*"]`."""
    try:
        orjson.dumps(table, default=str)
    except orjson.JSONEncodeError as error:
        raise InputError(f"{name}: a number is too large, or tables too deep ({error})") from None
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
