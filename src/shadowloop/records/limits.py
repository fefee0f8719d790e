"""The limits that the breakers apply, in the SDK and to stored runs alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of a breaker. Each `max_` value is the highest allowed, and None turns it off."""

    max_repeats: int | None = 4
    """How many times in a row one call, or one cycle of calls, may bring nothing new."""

    max_polls: int | None = 100
    """How many times in a row a call may be made in one turn while its results change."""

    max_cycle_length: int = 20
    """The longest cycle of calls that is looked for."""

    polling: Mapping[str, int] = field(default_factory=dict)
    """Limits by tool name or glob, in place of both `max_repeats` and `max_polls`."""

    max_context_growth: float | None = None
    """The context's size, as a multiple of the conversation's first context."""

    warn_context_growth: float | None = 4.0
    """The same multiple, past which growth is only reported."""

    context_floor_tokens: int = 16_000
    """A context no larger than this never counts as grown."""

    max_context_tokens: int | None = None
    """The context's size, whatever its first size was."""

    max_context_share: float | None = 0.65
    """The share of the model's context window past which a step is reported."""

    stop_context_share: float | None = 0.9
    """The share of that window that a run may grow to and still call tools."""

    context_window_tokens: int | None = None
    """The model's context window, in place of the one that genai-prices knows."""

    max_text_repeats: int | None = 4
    """How many times in a row one text may come, within a reply or step after step."""

    check_finish_reason: bool | None = True
    """Whether a truncated or filtered reply is a finding."""

    max_steps: int | None = 1_000
    """The steps that a run may have made before it starts another."""

    max_tokens: int | None = None
    """The tokens that a run may have used before it starts another step."""

    max_cost_usd: float | None = None
    """What a run may have spent before it starts another step."""

    max_seconds: float | None = None
    """How long a run may have lasted before it starts another step."""

    def __post_init__(self) -> None:
        for name in LIMIT_NAMES:
            value = getattr(self, name)
            is_size = name.startswith(("max_", "warn_", "stop_")) or name == "context_window_tokens"
            if is_size and value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
            if name.endswith("_share") and value is not None and value > 1:
                raise ValueError(f"{name} must be at most 1, as in 0.65, not {value!r}")
        if not 1 <= self.max_cycle_length <= 100:
            raise ValueError(f"max_cycle_length must be 1 to 100, not {self.max_cycle_length!r}")
        if self.context_floor_tokens < 0:
            raise ValueError("context_floor_tokens must not be negative")
        if not isinstance(self.polling, Mapping):
            raise ValueError(f"polling takes a budget for each tool, not {self.polling!r}")
        for tool, budget in self.polling.items():
            if not budget > 0:
                raise ValueError(f"the polling budget of {tool} must be above 0, not {budget!r}")


LIMIT_NAMES = tuple(limit.name for limit in fields(Limits))
