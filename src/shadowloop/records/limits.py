"""The limits that the breakers apply, in the SDK and to stored runs alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each `max_` value is the most that is allowed, and None switches that rule off.

    max_repeats: how many times running one call, or one cycle of calls, may come.
    max_cycle_length: the longest cycle that is looked for.
    polling: tool name or glob to its own, larger `max_repeats`.
    max_context_growth: the context's size as a multiple of the conversation's first one.
    context_floor_tokens: a context no larger than this never counts as grown.
    max_context_tokens: the context's size, whatever it began as.
    max_steps, max_tokens, max_seconds: what a run may have used before it starts another step.
    """

    max_repeats: int | None = 4
    max_cycle_length: int = 5
    polling: Mapping[str, int] = field(default_factory=dict)
    max_context_growth: float | None = 4.0
    context_floor_tokens: int = 16_000
    max_context_tokens: int | None = None
    max_steps: int | None = 100
    max_tokens: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in LIMIT_NAMES:
            value = getattr(self, name)
            if name.startswith("max_") and value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
        if not 1 <= self.max_cycle_length <= 100:
            raise ValueError(f"max_cycle_length must be 1 to 100, not {self.max_cycle_length!r}")
        if self.context_floor_tokens < 0:
            raise ValueError("context_floor_tokens must not be negative")
        for tool, budget in self.polling.items():
            if not budget > 0:
                raise ValueError(f"the polling budget of {tool} must be above 0, not {budget!r}")


LIMIT_NAMES = tuple(limit.name for limit in fields(Limits))
