"""The settings of the gate and of drift."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shadowloop.records.tables import ConfigTable, refuse_unknown_keys

Evidence = Literal["writes", "calls", "replies"]


def _false_switches_off(value: object) -> object:
    if value is True:
        raise ValueError("give a number, or false to switch this limit off")
    return None if value is False else value


_OFF = BeforeValidator(_false_switches_off)
_Share = Annotated[Annotated[float, Field(gt=0, lt=1)] | None, _OFF]
_Ratio = Annotated[Annotated[float, Field(gt=0, le=1000)] | None, _OFF]


class GateLimits(ConfigTable):
    """The limits that a candidate must meet to be promoted, in `[agents.NAME.gate]`.

    A share is a fraction between 0 and 1. `false` switches a limit off.
    """

    evidence: Evidence | None = None
    """Hold the verdict until some conversation has "writes", "calls" or "replies".

    The default is whatever the agent does. Everything is compared either way.
    """

    promote_below: _Share = 0.05
    """To promote, each kind of difference must be shown to exceed the noise floor in less than this
    share of conversations.
    """

    reject_above: _Share = 0.20
    """To reject, a kind of difference must be shown to be over `promote_below`, and be estimated
    over this share.
    """

    alpha: float = Field(default=0.05, gt=0, lt=0.5)
    """The highest chance of a wrong verdict of each kind."""

    max_success_loss: _Share = 0.05
    """How far the success rate may fall, as a share of conversations.

    With `false`, outcomes are ignored and differences decide.
    """

    new_write_tools: tuple[str, ...] = ()
    """Globs for the write tools that the candidate may use although the reference never does."""

    max_handoff_change: _Share = 0.05
    """How far the share of conversations with a handoff may rise or fall."""

    max_added_failures: _Share = 0.02
    """How far the share of conversations with no answer, or a cut-off answer, may rise."""

    max_added_trips: _Share = 0.02
    """How far the share of conversations that trip a breaker rule may rise."""

    max_added_assertion_failures: _Share = 0.05
    """How far the share of conversations that break an assertion may rise.

    Judged assertions are held to it separately, in the conversations that their judge read.
    """

    max_cost_ratio: _Ratio = 2.0
    """The most that the candidate may cost, as a multiple of the reference's cost."""

    max_latency_ratio: _Ratio = 2.0
    """The longest that the candidate may take, as a multiple of the control's time, or else the
    reference's.
    """

    max_blocked_runs: Annotated[Annotated[int, Field(ge=0)] | None, _OFF] = 0
    """How many runs may attempt something that the sandbox blocks."""

    min_coverage: _Share = 0.8
    """The lowest share of due steps that must have been judged.

    It also applies to the conversations that write: this share must have no write in an unjudged
    step.
    """

    max_failed_controls: _Share = 0.2
    """The highest share of conversations in which the control may have failed or be missing."""

    max_noise_floor: _Share = 0.8
    """The highest share of conversations in which the control may differ from the reference.

    Above 0.8, no candidate could be 0.20 worse than the control.
    """

    stale_after_s: Annotated[Annotated[float, Field(gt=0)] | None, _OFF] = 24 * 3600.0
    """Hold the verdict if no shadow of live traffic has answered for this many seconds."""

    settle_after_s: float = Field(default=1800.0, ge=0)
    """The idle time, in seconds, after which a conversation is taken to be over."""

    longest_wait_s: float = Field(default=4 * 3600.0, gt=0)
    """How long one open conversation can hold up those that began after it, in seconds."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.promote_below and self.reject_above and self.promote_below > self.reject_above:
            raise ValueError(
                f'"promote_below" ({self.promote_below:g}) is above '
                f'"reject_above" ({self.reject_above:g}); set both'
            )
        if self.settle_after_s > self.longest_wait_s:
            raise ValueError(
                f'"settle_after_s" ({self.settle_after_s:g}) is above '
                f'"longest_wait_s" ({self.longest_wait_s:g}); raise that too'
            )
        return self


Metric = Literal[
    "success",
    "replies",
    "reply_length",
    "tools",
    "steps",
    "context",
    "latency",
    "cost",
    "errors",
    "finish_reasons",
    "input_length",
    "labels",
    "divergence",
]


class DriftSettings(ConfigTable):
    """How recent traffic is compared with a baseline, in `[agents.NAME.drift]`."""

    baseline_version: str | None = None
    """A version to pin as the baseline. The traffic of other versions is compared with it."""

    baseline_since: datetime | None = None
    """The start of a pinned baseline, in UTC unless it has an offset. It needs `baseline_until`."""

    baseline_until: datetime | None = None
    """The end of a pinned baseline, in UTC unless it has an offset. Only later traffic is compared.
    """

    trailing_days: float = Field(default=7.0, gt=0, le=90)
    """The length of the baseline, in days, unless one is pinned."""

    window_hours: float = Field(default=24.0, ge=0.01, le=24 * 30)
    """The longest window of recent traffic, in hours.

    The shorter windows, and the time between tests, scale with it.
    """

    settle_after_s: float = Field(default=600.0, ge=0, le=7 * 86400)
    """How long a conversation with an id must be idle before it counts, in seconds."""

    min_conversations: int = Field(default=30, ge=5, le=2000)
    """The fewest conversations that the baseline and the window must each have."""

    min_change: float = Field(default=0.2, ge=0, le=1000)
    """The smallest relative change in an amount that counts. 0.2 is a factor of 1.2, up or down."""

    min_latency_change: float = Field(default=0.5, ge=0, le=1000)
    """The smallest relative change in latency that counts.

    Its default is higher, because the speed of providers varies.
    """

    min_share_change: float = Field(default=0.02, ge=0, lt=1)
    """The smallest change in a share of conversations that counts. 0.02 is 2 percentage points."""

    days_per_false_alarm: float = Field(default=100.0, ge=1, le=1e9)
    """The mean number of days between false alarms, for each agent, over all metrics and windows.
    """

    ignore: tuple[str, ...] = ()
    """The metrics to leave out, by name or as `metric.subject` globs."""

    @field_validator("baseline_since", "baseline_until")
    @classmethod
    def _default_to_utc(cls, moment: datetime | None) -> datetime | None:
        return moment.replace(tzinfo=UTC) if moment and not moment.tzinfo else moment

    @field_validator("ignore")
    @classmethod
    def _check_metrics(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        refuse_unknown_keys(
            {pattern.partition(".")[0]: None for pattern in patterns}, get_args(Metric)
        )
        return patterns

    @model_validator(mode="after")
    def _check_baseline_range(self) -> Self:
        if self.baseline_since and not self.baseline_until:
            raise ValueError('"baseline_since" needs "baseline_until"')
        since, until = self.baseline_since, self.baseline_until
        if since and until and since >= until:
            raise ValueError('"baseline_since" must be before "baseline_until"')
        return self

    @property
    def is_pinned(self) -> bool:
        """Whether the baseline is a fixed version or time range, and not a trailing one."""
        return self.baseline_version is not None or self.baseline_until is not None
