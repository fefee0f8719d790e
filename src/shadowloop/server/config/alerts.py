"""The `[alerts]` table: when an alert fires, and where it is sent."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from shadowloop.records.tables import Address, ConfigTable
from shadowloop.server.config.demo import DEMO_AGENT

Severity = Literal["critical", "warning", "info"]
ChannelKind = Literal["alertmanager", "webhook", "apprise"]
RESERVED_LABELS = ("alertname", "severity", "service")
"""The labels that every alert has in Alertmanager, which a rule cannot set."""

# A SQL rule's query runs once for all agents, so these keys cannot be set for a single agent.
_QUERY_KEYS = ("query", "labels", "every_s", "timeout_s")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name is up to 64 letters, digits, _ and -, and starts with a letter")
    return name


def label_name(name: str) -> str:
    """Return `name` if it can be a label of an alert, and raise ValueError if not."""
    if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        raise ValueError("a label's name is letters, digits and _")
    if name in RESERVED_LABELS:
        raise ValueError(f"{', '.join(RESERVED_LABELS)} are labels of every alert")
    return name


_Name = Annotated[str, AfterValidator(_check_name)]
_Seconds = Annotated[float, Field(ge=0, le=30 * 86_400)]
_Window = Annotated[float, Field(gt=0, le=86_400)]


class AlertRule(ConfigTable):
    """The keys that every alert rule has."""

    enabled: bool = True
    """Whether the rule is evaluated. `drift = false` under `[alerts.rules]` is short for this."""

    severity: Severity = "warning"
    """The severity of the rule's alerts: "critical", "warning" or "info"."""

    for_s: _Seconds = 0
    """How long the condition must hold before the alert fires, in seconds."""

    keep_firing_s: _Seconds = 60
    """How long the condition must stay clear before the alert resolves, in seconds.

    Each return within a day makes that four times as long, up to 6 hours.
    """

    agents: tuple[str, ...] = ("*",)
    """Globs for the agents that the rule applies to."""

    for_agent: dict[str, Self] = {}
    """Keys to override for single agents, in a table under each agent's name."""

    @model_validator(mode="before")
    @classmethod
    def _merge_overrides(cls, table: object) -> object:
        table = _as_table(table)
        if not isinstance(table, dict) or not isinstance(table.get("for_agent"), dict):
            return table
        shared = {key: value for key, value in table.items() if key not in ("for_agent", "agents")}
        overrides = {agent: _as_table(override) for agent, override in table["for_agent"].items()}
        for agent, override in overrides.items():
            if isinstance(override, dict):
                if fixed := override.keys() & {"agents", "for_agent", *_QUERY_KEYS}:
                    raise ValueError(f'"{min(fixed)}" cannot be set for one agent')
                overrides[agent] = {**shared, **override}
        return {**table, "for_agent": overrides}

    def of(self, agent: str | None) -> Self:
        """Return this rule with the overrides for `agent` applied."""
        return self.for_agent.get(agent or "", self)

    def watches(self, agent: str | None) -> bool:
        """Return whether the rule is enabled for `agent`."""
        is_named = agent is None or agent in self.for_agent
        is_chosen = is_named or any(fnmatchcase(agent or "", pattern) for pattern in self.agents)
        return is_chosen and self.of(agent).enabled

    @property
    def is_used(self) -> bool:
        """Whether the rule is enabled for any agent."""
        return self.enabled or any(override.enabled for override in self.for_agent.values())


def _as_table(table: object) -> object:
    """Expand a boolean into a table: `silent = false` is short for `enabled = false`."""
    return {"enabled": table} if isinstance(table, bool) else table


class RunawayRule(AlertRule):
    """Fires when a run has tripped a breaker rule and is still going."""

    severity: Severity = "critical"
    """The severity of the rule's alerts."""

    steps_past_trip: int = Field(default=10, ge=0)
    """How many steps the run must have taken since it tripped."""

    window_s: _Window = 300
    """The run counts as still going if its last step is at most this many seconds old."""


class SurgeRule(AlertRule):
    """Fires when more conversations show something than usual."""

    window_s: _Window = 300
    """How recent the newest such conversation must be, in seconds."""

    times_usual: float = Field(default=2, ge=1)
    """The threshold, as a multiple of the past week's odds. The threshold is at least 1%."""

    always_above: float = Field(default=0.5, gt=0, lt=1)
    """The highest that the threshold can go, as a share, so that a lasting fault never counts as
    usual.
    """

    above: Annotated[float, Field(ge=0, lt=1)] | None = None
    """A fixed threshold, as a share of conversations, in place of any other.

    With 0, every such conversation fires.
    """


class RateRule(SurgeRule):
    """Fires when more conversations have a finding than usual."""

    first_in_a_week: bool | None = None
    """Whether one finding is enough when the past week had none.

    By default, one is enough only if the store holds no earlier one.
    """

    ignore: tuple[str, ...] = ()
    """Globs for the breaker rules or assertions to leave out."""


class QualityRule(SurgeRule):
    """Fires when more conversations go wrong than usual, until later ones show a recovery."""

    window_s: _Window = 86_400
    """How long the alert lasts if no later conversations show a recovery, in seconds."""

    always_above: float = Field(default=0.8, gt=0, lt=1)
    """The highest that the threshold can go, as a share. It is also a new agent's threshold."""


class SuccessRateRule(QualityRule):
    """Fires when more of the labelled conversations fail than usual."""

    severity: Severity = "critical"
    """The severity of the rule's alerts."""

    times_usual: float = Field(default=1.5, ge=1)
    """The threshold for the share that fail, as a multiple of the past week's odds."""


class ErrorRateRule(SuccessRateRule):
    """Fires when more conversations have a run that ends in an error than usual."""

    always_above: float = Field(default=0.5, gt=0, lt=1)
    """The highest that the threshold can go, as a share. It is also a new agent's threshold."""


class CallErrorsRule(QualityRule):
    """Fires when calls of a tool or of the model fail in more conversations than usual."""

    ignore: tuple[str, ...] = ()
    """Globs for the tools to leave out. "model" leaves out the model's calls."""


class NewErrorRule(AlertRule):
    """Fires when a version keeps having a kind of error that no earlier version had."""

    window_s: _Window = 86_400
    """How recent the newest such error must be, in seconds."""

    at_least: int = Field(default=3, ge=1)
    """The fewest conversations that must have the error."""


class ReplyLengthRule(AlertRule):
    """Fires when most replies are far shorter or longer than usual."""

    window_s: _Window = 86_400
    """How long the alert lasts if no later conversations show a recovery, in seconds."""

    times_usual: float = Field(default=2, gt=1)
    """How many times as short or as long as the usual median a reply must be."""


class TripRateRule(RateRule):
    """Fires when more conversations trip a breaker rule than usual."""

    severity: Severity = "critical"
    """The severity of the rule's alerts."""


class TailLatencyRule(AlertRule):
    """Fires when the 95th percentile of run duration is shown to be over a threshold."""

    window_s: _Window = 300
    """How recent the newest slow run must be, in seconds."""

    times_usual: float = Field(default=2, ge=1)
    """The threshold, as a multiple of the past week's 95th percentile."""

    at_least_s: float = Field(default=1, ge=0)
    """The lowest that the threshold can go, in seconds."""

    above_s: Annotated[float, Field(gt=0)] | None = None
    """A fixed threshold, in seconds. It replaces `times_usual` and `at_least_s`."""


class SilentRule(AlertRule):
    """Fires when an agent sends nothing at a time when it is usually busy."""

    severity: Severity = "critical"
    """The severity of the rule's alerts."""

    for_s: _Seconds = 60
    """How long the condition must hold before the alert fires, in seconds.

    The default lets queued spans arrive after a restart.
    """

    keep_firing_s: _Seconds = 0
    """How long the condition must stay clear before the alert resolves, in seconds."""

    at_least_s: _Seconds = 600
    """The shortest silence that counts, in seconds."""

    missed_conversations: int = Field(default=20, ge=0)
    """How many conversations the agent would usually have had during the silence."""

    forget_after_s: Annotated[float, Field(gt=0, le=7 * 86_400)] = 7 * 86_400
    """After this many seconds of silence, the agent is taken to be retired and the alert resolves.
    """


class ShadowStoppedRule(AlertRule):
    """Fires when a candidate or a control answers none of the conversations that it is due."""

    for_s: _Seconds = 60
    """How long the condition must hold before the alert fires, in seconds."""

    wait_s: _Seconds = 300
    """How long a conversation must have waited before it counts as missed, in seconds."""

    missed_conversations: int = Field(default=5, ge=1, le=100)
    """How many conversations must have been missed."""

    over_budget: bool = True
    """Whether a spent budget counts as a stop."""


class SlowRule(AlertRule):
    """A rule whose condition changes slowly: `divergence` or `drift`."""

    keep_firing_s: _Seconds = 900
    """How long the condition must stay clear before the alert resolves, in seconds."""


class CanaryRule(AlertRule):
    """Fires when a new version's live traffic is shown to be worse than the version before it."""

    severity: Severity = "critical"
    """The severity of the rule's alerts."""


class AlertRules(ConfigTable):
    """The built-in alert rules, in `[alerts.rules]`."""

    runaway: RunawayRule = RunawayRule()
    """A run has tripped a breaker rule other than `context_growth`, and is still going."""

    trip_rate: TripRateRule = TripRateRule()
    """More conversations trip a breaker rule than usual, whether or not they were stopped."""

    assertion_failures: RateRule = RateRule()
    """More conversations break an assertion than usual. Each assertion is counted by itself."""

    success_rate: SuccessRateRule = SuccessRateRule()
    """More of the conversations that have a success label fail than usual."""

    error_rate: ErrorRateRule = ErrorRateRule()
    """More conversations have a run that ends in an error than usual, or most of them do."""

    refusals: QualityRule = QualityRule()
    """More conversations have a reply that refuses than usual."""

    empty_replies: QualityRule = QualityRule()
    """More conversations have an empty reply than usual."""

    new_error: NewErrorRule = NewErrorRule()
    """A version keeps having a kind of error that no earlier version had."""

    call_errors: CallErrorsRule = CallErrorsRule()
    """Calls of a tool or of the model fail more often than usual. Each is counted by itself."""

    reply_length: ReplyLengthRule = ReplyLengthRule()
    """Most replies are far shorter or longer than usual."""

    tail_latency: TailLatencyRule = TailLatencyRule()
    """The 95th percentile of run duration is over a threshold."""

    silent: SilentRule = SilentRule()
    """An agent sends nothing at a time when it is usually busy."""

    shadow_stopped: ShadowStoppedRule = ShadowStoppedRule()
    """A candidate or a control has stopped answering."""

    canary: CanaryRule = CanaryRule()
    """The gate rejects a new version on its live traffic."""

    divergence: SlowRule = SlowRule()
    """The gate rejects a configured candidate."""

    drift: SlowRule = SlowRule()
    """An agent has drifted from its baseline."""

    rule_failed: AlertRule = AlertRule()
    """Another rule could not be evaluated."""


class SqlRule(AlertRule):
    """An alert rule of your own, in `[alerts.sql.NAME]`."""

    query: str = Field(min_length=1)
    """One SELECT over the views. Each row that it returns is an alert."""

    labels: tuple[Annotated[str, AfterValidator(label_name)], ...] | None = None
    """The columns that identify an alert, together with `agent`.

    The default is every text column but `summary`.
    """

    every_s: float = Field(default=30, ge=0.1, le=86_400)
    """How often the query runs, in seconds."""

    timeout_s: float = Field(default=10, gt=0, le=300)
    """The time limit for the query, in seconds."""


class Channel(ConfigTable):
    """A destination for alerts, in `[alerts.channels.NAME]`."""

    kind: ChannelKind
    """How alerts are sent: "alertmanager", "webhook", or "apprise" for Slack, PagerDuty, e-mail and
    others.
    """

    url: Address | None = None
    """The address to send to. Give either this or `url_env`."""

    url_env: str | None = None
    """The environment variable that holds the address.

    Use it for an address with a secret in it, as all Apprise addresses are.
    """

    token_env: str | None = None
    """The environment variable that holds a bearer token."""

    rules: tuple[str, ...] = ("*",)
    """Globs for the rules whose alerts are sent here."""

    agents: tuple[str, ...] = ("*",)
    """Globs for the agents whose alerts are sent here."""

    severities: tuple[Severity, ...] = ("critical", "warning", "info")
    """The severities that are sent here."""

    timeout_s: float = Field(default=10, gt=0, le=60)
    """The time limit for one delivery, in seconds."""

    @model_validator(mode="before")
    @classmethod
    def _check_no_secrets(cls, table: object) -> object:
        """Check the whole table at once, because an error about one key would quote its value."""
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
        """Return whether an alert with this rule, agent and severity is sent to this channel."""
        # The demo's runs stay in the store, where a later `serve` sees them trip.
        return (
            agent != DEMO_AGENT
            and severity in self.severities
            and any(fnmatchcase(rule, pattern) for pattern in self.rules)
            and any(fnmatchcase(agent or "", pattern) for pattern in self.agents)
        )


class AlertSettings(ConfigTable):
    """The `[alerts]` table."""

    base_url: Address | None = None
    """The address of the pages, for links in alerts. The default is where `serve` listens."""

    group_s: _Seconds = 30
    """The shortest time between two messages about one rule and agent, in seconds."""

    repeat_s: Annotated[float, Field(ge=1, le=365 * 86_400)] = 4 * 3600
    """The time after which an alert that still fires is sent again, in seconds."""

    rules: AlertRules = AlertRules()
    """The built-in rules."""

    sql: dict[_Name, SqlRule] = Field(default={}, max_length=50)
    """Your own rules, by name."""

    channels: dict[_Name, Channel] = Field(default={}, max_length=50)
    """Where alerts are sent, by name."""

    @model_validator(mode="after")
    def _check_rule_names(self) -> Self:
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
        """The built-in rules and the SQL rules, by name."""
        return {**dict(self.rules), **self.sql}
