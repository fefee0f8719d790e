"""When an alert fires, and where it goes."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from shadowloop.records.tables import Address, ConfigTable
from shadowloop.server.config.demo import DEMO_AGENT

Severity = Literal["critical", "warning", "info"]
ChannelKind = Literal["alertmanager", "webhook", "apprise"]
RESERVED_LABELS = ("alertname", "severity", "service")  # Alertmanager is given these


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name is up to 64 letters, digits, _ and -, and starts with a letter")
    return name


def label_name(name: str) -> str:
    if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        raise ValueError("a label's name is letters, digits and _")
    if name in RESERVED_LABELS:
        raise ValueError(f"{', '.join(RESERVED_LABELS)} are labels of every alert")
    return name


_Name = Annotated[str, AfterValidator(_name)]
_Seconds = Annotated[float, Field(ge=0, le=30 * 86_400)]
_Window = Annotated[float, Field(gt=0, le=86_400)]


class AlertRule(ConfigTable):
    """`for_agent` holds this rule as it is for single agents, with their own keys laid over it."""

    enabled: bool = True
    severity: Severity = "warning"
    for_s: _Seconds = 0
    keep_firing_s: _Seconds = 60
    agents: tuple[str, ...] = ("*",)
    for_agent: dict[str, Self] = {}

    @model_validator(mode="before")
    @classmethod
    def _switches_and_overrides(cls, table: object) -> object:
        table = _as_table(table)
        if not isinstance(table, dict) or not isinstance(table.get("for_agent"), dict):
            return table
        shared = {key: value for key, value in table.items() if key not in ("for_agent", "agents")}
        overrides = {agent: _as_table(own) for agent, own in table["for_agent"].items()}
        for agent, own in overrides.items():
            if isinstance(own, dict):
                if fixed := own.keys() & {"agents", "for_agent", *_OF_THE_WHOLE_QUERY}:
                    raise ValueError(f'"{min(fixed)}" cannot be set for one agent')
                overrides[agent] = {**shared, **own}
        return {**table, "for_agent": overrides}

    def of(self, agent: str | None) -> Self:
        return self.for_agent.get(agent or "", self)

    def watches(self, agent: str | None) -> bool:
        is_named = agent is None or agent in self.for_agent
        is_chosen = is_named or any(fnmatchcase(agent or "", each) for each in self.agents)
        return is_chosen and self.of(agent).enabled

    @property
    def is_used(self) -> bool:
        return self.enabled or any(own.enabled for own in self.for_agent.values())


def _as_table(table: object) -> object:
    """`silent = false` is short for `enabled = false` in its table."""
    return {"enabled": table} if isinstance(table, bool) else table


class RunawayRule(AlertRule):
    severity: Severity = "critical"
    steps_past_trip: int = Field(default=10, ge=0)
    window_s: _Window = 300


class RateRule(AlertRule):
    window_s: _Window = 300
    times_usual: float = Field(default=2, ge=1)
    always_above: float = Field(default=0.5, gt=0, lt=1)
    above: Annotated[float, Field(ge=0, lt=1)] | None = None
    first_in_a_week: bool = True
    ignore: tuple[str, ...] = ()


class TripRateRule(RateRule):
    severity: Severity = "critical"


class TailLatencyRule(AlertRule):
    window_s: _Window = 300
    times_usual: float = Field(default=2, ge=1)
    at_least_s: float = Field(default=1, ge=0)
    above_s: Annotated[float, Field(gt=0)] | None = None


class SilentRule(AlertRule):
    severity: Severity = "critical"
    for_s: _Seconds = 60  # after a restart, the agents' queued spans arrive within this
    keep_firing_s: _Seconds = 0
    at_least_s: _Seconds = 600
    missed_conversations: int = Field(default=20, ge=0)
    forget_after_s: Annotated[float, Field(gt=0, le=7 * 86_400)] = 7 * 86_400


class ShadowStoppedRule(AlertRule):
    for_s: _Seconds = 60
    wait_s: _Seconds = 300
    missed_conversations: int = Field(default=5, ge=1, le=100)
    over_budget: bool = True


class SlowRule(AlertRule):
    keep_firing_s: _Seconds = 900


class AlertRules(ConfigTable):
    runaway: RunawayRule = RunawayRule()
    trip_rate: TripRateRule = TripRateRule()
    assertion_failures: RateRule = RateRule()
    tail_latency: TailLatencyRule = TailLatencyRule()
    silent: SilentRule = SilentRule()
    shadow_stopped: ShadowStoppedRule = ShadowStoppedRule()
    divergence: SlowRule = SlowRule()
    drift: SlowRule = SlowRule()
    rule_failed: AlertRule = AlertRule()


class SqlRule(AlertRule):
    query: str = Field(min_length=1)
    labels: tuple[Annotated[str, AfterValidator(label_name)], ...] | None = None
    every_s: float = Field(default=30, ge=0.1, le=86_400)
    timeout_s: float = Field(default=10, gt=0, le=300)


_OF_THE_WHOLE_QUERY = ("query", "labels", "every_s", "timeout_s")


class Channel(ConfigTable):
    kind: ChannelKind
    url: Address | None = None
    url_env: str | None = None
    token_env: str | None = None
    rules: tuple[str, ...] = ("*",)
    agents: tuple[str, ...] = ("*",)
    severities: tuple[Severity, ...] = ("critical", "warning", "info")
    timeout_s: float = Field(default=10, gt=0, le=60)

    @model_validator(mode="before")
    @classmethod
    def _no_secrets(cls, table: object) -> object:
        """Checked on the whole table, since an error in one key would quote its value."""
        if not isinstance(table, dict):
            return table
        if ("url" in table) == ("url_env" in table):
            raise ValueError('give one of "url" and "url_env"')
        if table.get("kind") == "apprise" and table.keys() & {"url", "token_env"}:
            raise ValueError('an Apprise address holds its secret: name its variable in "url_env"')
        if "@" in str(table.get("url", "")):
            raise ValueError('an address with a password belongs in a variable, named in "url_env"')
        for key in ("url_env", "token_env"):
            if not re.fullmatch(r"[A-Za-z_]\w*", str(table.get(key, key))):
                raise ValueError(f'"{key}" takes the name of an environment variable')
        return table

    def takes(self, rule: str, agent: str | None, severity: str) -> bool:
        # The demo's runs stay in the store, where a later `serve` sees them trip.
        return (
            agent != DEMO_AGENT
            and severity in self.severities
            and any(fnmatchcase(rule, pattern) for pattern in self.rules)
            and any(fnmatchcase(agent or "", pattern) for pattern in self.agents)
        )


class AlertSettings(ConfigTable):
    base_url: Address | None = None
    group_s: _Seconds = 30
    repeat_s: Annotated[float, Field(ge=1, le=365 * 86_400)] = 4 * 3600
    rules: AlertRules = AlertRules()
    sql: dict[_Name, SqlRule] = Field(default={}, max_length=50)
    channels: dict[_Name, Channel] = Field(default={}, max_length=50)

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if taken := self.sql.keys() & AlertRules.model_fields.keys():
            raise ValueError(f'"sql.{min(taken)}" has the name of a built-in rule')
        names = list(self.every_rule)
        for name, channel in self.channels.items():
            for pattern in channel.rules:
                if not any(fnmatchcase(rule, pattern) for rule in names):
                    raise ValueError(
                        f'"channels.{name}.rules": no rule is named "{pattern}"; '
                        f"the rules are {', '.join(names)}"
                    )
        return self

    @property
    def every_rule(self) -> dict[str, AlertRule]:
        return {**dict(self.rules), **self.sql}
