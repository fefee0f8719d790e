"""The limits that the breakers apply, in the SDK and to stored runs alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each `max_` value is the most that is allowed, and None switches that rule off.

    max_repeats: how many times running one call, or one cycle of calls, may come to no effect.
    max_polls: how many times running it may come in one turn while its results move on.
    max_cycle_length: the longest cycle that is looked for.
    polling: tool name or glob to its own limit, in place of both of those.
    max_context_growth: the context's size as a multiple of the conversation's first one.
    warn_context_growth: the same multiple, past which growth is only reported.
    context_floor_tokens: a context no larger than this never counts as grown.
    max_context_tokens: the context's size, whatever it began as.
    max_context_share: the share of the model's context window past which a step is reported.
    stop_context_share: the share that a run may grow to and still call tools.
    context_window_tokens: that window, in place of the one that genai-prices knows.
    max_text_repeats: how many times running one text may come, in a reply or step after step.
    check_finish_reason: whether a truncated or filtered reply is a finding.
    max_steps, max_tokens, max_cost_usd, max_seconds: what a run may have used before it starts
        another step.
    """

    max_repeats: int | None = 4
    max_polls: int | None = 100
    max_cycle_length: int = 20
    polling: Mapping[str, int] = field(default_factory=dict)
    max_context_growth: float | None = None
    warn_context_growth: float | None = 4.0
    context_floor_tokens: int = 16_000
    max_context_tokens: int | None = None
    max_context_share: float | None = 0.65
    stop_context_share: float | None = 0.9
    context_window_tokens: int | None = None
    max_text_repeats: int | None = 4
    check_finish_reason: bool | None = True
    max_steps: int | None = 1_000
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    max_seconds: float | None = None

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
