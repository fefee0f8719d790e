"""The top level of `shadowloop.toml`, and the table of each agent."""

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
_KEYS_NOT_IN_DIGEST = {
    "candidates",
    "control",
    "gate",
    "judge",
    "drift",
    "replay",
    "failure_cost_usd",
}
_SHARED_WITH_THE_CONTROL = ("allow", "env", "live_reads")


class AgentConfig(ConfigTable):
    """The settings of one agent, in `[agents.NAME]`.

    `[agents."*"]` holds the defaults for every agent.
    """

    reference: str | None = None
    """The version that is mirrored and compared with.

    By default it is the version that is live. Transcripts of human operators have the version
    "human".
    """

    read_tools: tuple[str, ...] = ()
    """Globs for the tools that only read.

    They apply to tools whose effect the SDK did not record; any other such tool counts as a write.
    """

    handoff_tools: tuple[str, ...] = ()
    """Globs for the tools that hand the conversation off, where the SDK recorded no effect."""

    error_pattern: Annotated[str, AfterValidator(check_pattern)] | None = None
    """A regular expression. A tool call whose result contains a match counts as failed."""

    ignore_arguments: tuple[str, ...] = ()
    """Globs over `tool.argument` for arguments that are not compared.

    Further dots name nested keys.
    """

    unordered_arguments: tuple[str, ...] = ()
    """Globs over `tool.argument` for lists whose order does not matter."""

    tolerances: dict[str, Tolerance] = {}
    """How far two numbers may be apart and still count as equal, by `tool.argument` glob.

    Give an amount, such as 0.01, or a share of the reference's value, such as "2%".
    """

    comparator: FunctionName | None = None
    """Your own function, as `module:function`.

    It is asked about two calls of one tool that still differ after the other settings are applied.
    """

    judge: Judge | None = None
    """The model that decides whether two replies mean the same, or `false` for none.

    By default it is the model of each step-mode candidate's control, at that control's endpoint.
    """

    breaker: Limits = Limits()
    """The limits past which a run is marked as a runaway. `false` switches a limit off."""

    assertions: AssertionSettings = AssertionSettings()
    """The rules that every run is checked against."""

    candidates: dict[str, Candidate] = {}
    """The models or agents to test in shadow, each in a table under its name."""

    control: tuple[Candidate, ...] = ()
    """The reference, run again in shadow to measure how often it differs from itself.

    By default it is the recorded model, asked at each step-mode candidate's endpoint. Give `false`
    for no control, `true` to ask OpenAI, an entry as `module:function`, a table with a candidate's
    keys, or a list with at most one of these for each mode.
    """

    gate: GateLimits = GateLimits()
    """The limits that a candidate must meet to be promoted."""

    drift: DriftSettings = DriftSettings()
    """The baseline for drift, and the smallest changes that count."""

    replay: ReplaySettings = ReplaySettings()
    """The faults, input stress, load and scores of a replay."""

    failure_cost_usd: float | None = Field(default=None, ge=0)
    """What one failure costs you, in US dollars. It is used in cost projections."""

    loaded_comparator: Comparator | None = Field(default=None, exclude=True)
    """The function that `comparator` names, once it has been imported."""

    is_control_off: bool = Field(default=False, exclude=True, validation_alias=AliasPath("control"))
    """Whether the file says `control = false`."""

    is_judge_off: bool = Field(default=False, exclude=True, validation_alias=AliasPath("judge"))
    """Whether the file says `judge = false`."""

    @property
    def idempotency_keys(self) -> tuple[str, ...]:
        return self.assertions.idempotency_keys

    @property
    def idempotent_tools(self) -> tuple[str, ...]:
        return self.assertions.idempotent_tools

    def version_of(self, name: str) -> str:
        """Return the version that a candidate's runs have once it is live."""
        candidate = self.candidates.get(name)
        return (candidate and candidate.ships_as) or name

    def control_for(self, name: str) -> Candidate | None:
        """Return a candidate's control: the one configured for its mode, or else the default."""
        candidate = self.candidates.get(name)
        if candidate is None:
            return None
        configured = next(
            (control for control in self.control if control.mode == candidate.mode), None
        )
        return configured or (None if self.is_control_off else candidate.default_control)

    @property
    def reply_judges(self) -> dict[str | None, Judge]:
        """The reply judges, keyed by the candidate whose budget pays for each.

        A configured judge has its own budget, so its key is None.
        """
        if self.judge or self.is_judge_off:
            return {None: self.judge} if self.judge else {}
        return {
            name: (self.control_for(name) or default).as_judge(candidate.budget_usd_per_day)
            for name, candidate in self.candidates.items()
            if (default := candidate.default_control)
        }

    @property
    def judge_definition(self) -> str | None:
        """The `definition` of the reply verdicts that count, or None where the judge is off."""
        if self.judge:
            return self.judge.definition
        return None if self.is_judge_off else DEFAULT_JUDGE_DEFINITION

    @field_validator("is_control_off", "is_judge_off", mode="before")
    @classmethod
    def _is_set_to_false(cls, value: object) -> bool:
        return any(item is False for item in (value if isinstance(value, list) else [value]))

    @field_validator("judge", mode="before")
    @classmethod
    def _parse_judge(cls, judge: object) -> object:
        return None if isinstance(judge, bool) else judge

    @field_validator("breaker", mode="before")
    @classmethod
    def _parse_breaker(cls, table: object) -> object:
        """TOML has no null, so `max_steps = false` stands for None."""
        refuse_unknown_keys(table, LIMIT_NAMES)
        if not isinstance(table, dict):
            return table
        return {key: None if value is False else value for key, value in table.items()}

    @field_validator("tolerances", mode="before")
    @classmethod
    def _parse_tolerances(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        return {
            path: _parse_tolerance(path, amount) for path, amount in flatten_keys(table).items()
        }

    @field_validator("ignore_arguments", "unordered_arguments", "tolerances")
    @classmethod
    def _check_argument_patterns(cls, patterns: Any) -> Any:
        for pattern in patterns:
            if "." not in pattern:
                raise ValueError(f'write tool.argument, as in "*.{pattern}"')
        return patterns

    @field_validator("control", mode="before")
    @classmethod
    def _parse_controls(cls, control: object, info: ValidationInfo) -> object:
        controls = control if isinstance(control, list) else [control]
        peers = list(info.data.get("candidates", {}).values())
        return [_control_table(table, peers) for table in controls if table is not False]

    @field_validator("control")
    @classmethod
    def _check_one_control_per_mode(cls, controls: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
        if len({control.mode for control in controls}) < len(controls):
            raise ValueError("give at most one control for step mode and one for run mode")
        return controls


def flatten_keys(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `table` with the keys of nested tables joined by dots.

    TOML reads an unquoted key such as refund.amount as a table within a table.
    """
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            flatten_keys(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat


def _parse_tolerance(path: str, amount: object) -> Tolerance:
    match = re.fullmatch(r"((?:\d*\.)?\d+(?:e[-+]?\d\d?)?)\s*(%?)", str(amount).strip())
    if match is None:
        raise ValueError(f'"{path}" takes an amount, as in 0.01, or a share, as in "2%"')
    number = Decimal(match[1])  # With floats, 0.7 / 100 would be less than 0.007.
    return Tolerance(share=float(number / 100)) if match[2] else Tolerance(float(number))


def _control_table(control: object, peers: list[Candidate]) -> object:
    """Return a control's full table.

    It inherits the budget and permissions of the candidates in its mode, unless it sets its own.
    """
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
            shared[key] = sorted({item for peer in peers for item in getattr(peer, key)})
        shared["stand_ins"] = {
            tool: result for peer in peers for tool, result in peer.stand_ins.items()
        }
    return {**shared, **table}


_DEFAULT_AGENT = AgentConfig()
_DEMO_AGENT_CONFIG = AgentConfig.model_validate(DEMO_TABLE)


class AttributeNames(ConfigTable):
    """The span or resource attributes to read, for instrumentation that uses its own names."""

    agent: str | None = None
    """The attribute that holds the agent's name."""

    version: str | None = None
    """The attribute that holds the agent's version."""

    conversation: str | None = None
    """The attribute that holds the conversation's id."""

    user: str | None = None
    """The attribute that holds the user's id."""


class Config(ConfigTable):
    """The whole of `shadowloop.toml`."""

    attributes: AttributeNames = AttributeNames()
    """Where your instrumentation records the agent, version, conversation and user."""

    prices: dict[str, Price] = {}
    """Your own prices by model, in US dollars per million tokens.

    They take precedence over the built-in prices, and over a cost that a gateway states.
    """

    privacy: Privacy = Privacy()
    """What is masked before it is stored."""

    alerts: AlertSettings = AlertSettings()
    """When alerts fire, and where they are sent."""

    store: StoreSettings = StoreSettings()
    """How long data is kept, and how fast it is accepted."""

    agents: dict[str, AgentConfig] = {}
    """The settings of each agent, by name. The table "*" holds defaults for all of them."""

    folder: Path | None = Field(default=None, exclude=True)
    """The folder in which the user's code is found."""

    @field_validator("privacy", mode="before")
    @classmethod
    def _check_privacy_keys(cls, table: object) -> object:
        refuse_unknown_keys(table, _keys_of(Privacy))
        return table

    @field_validator("prices", mode="before")
    @classmethod
    def _check_price_keys(cls, prices: object) -> object:
        for table in fields(prices).values():
            refuse_unknown_keys(table, _keys_of(Price))
        return prices

    def agent(self, name: str) -> AgentConfig:
        """Return an agent's settings, or the defaults if it has no table."""
        return self.agents.get(name) or self._default_agent_config(name)

    def budget_setting(self, agent: str, *keys: str) -> str:
        """Return the words that tell where the budget of one of an agent's tables is set."""
        candidate = self.agent(agent).candidates.get(keys[-1]) if keys[0] == "candidates" else None
        if candidate and candidate.is_from_options:
            return "give --budget"
        table = table_name("agents", agent if agent in self.agents else DEFAULTS, *keys)
        return f"set budget_usd_per_day under {table}"

    def _default_agent_config(self, name: str) -> AgentConfig:
        """Return the settings of an agent that has no table.

        `[agents."*"]` is meant for the user's agents, so the demo agent does not inherit it.
        """
        return (
            _DEMO_AGENT_CONFIG if name == DEMO_AGENT else self.agents.get(DEFAULTS, _DEFAULT_AGENT)
        )

    @property
    def judgement(self) -> str:
        """A digest of the settings that the derived tables depend on."""
        defaults = _digest_input(self.agent(DEFAULTS))
        agents = {name: _digest_input(agent) for name, agent in self.agents.items()}
        overrides = {
            name: agent
            for name, agent in agents.items()
            if agent != _digest_input(self._default_agent_config(name))
        }
        inputs = [defaults, overrides, self.attributes.model_dump(), list(self.prices.items())]
        return derive_id(orjson.dumps(inputs, option=orjson.OPT_SORT_KEYS))


def table_digest(agent: str, config: Config, *identity: str | bytes) -> str:
    """Return the id under which a start of `serve` records a candidate or a judge."""
    return derive_id(agent if agent in config.agents else DEFAULTS, *identity)


def _digest_input(agent: AgentConfig) -> dict[str, Any]:
    assertions = agent.assertions
    code = (agent.loaded_comparator, *assertions.loaded)
    return {
        **agent.model_dump(mode="json", exclude=_KEYS_NOT_IN_DIGEST),
        "assertions": assertions.model_dump(mode="json", exclude={"judged"}),
        "code": [function.code for function in code if function],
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
        merged = {agent: _overlay(defaults, agent_table) for agent, agent_table in agents.items()}
        table = {**table, "agents": {DEFAULTS: defaults, **merged}}
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error)}") from None


def _overlay(below: object, above: object) -> object:
    """Return `above` merged into `below`, table by table."""
    if not isinstance(below, dict) or not isinstance(above, dict):
        return above
    return {**below, **{key: _overlay(below.get(key), value) for key, value in above.items()}}
