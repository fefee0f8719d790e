"""How much of its model's context window a step fills, by the windows in genai-prices."""

from functools import lru_cache

from shadowloop.records.limits import Limits
from shadowloop.records.runs import Step

SMALLEST_WINDOW_TOKENS = 4_000  # of a chat model; a context that is safe in it needs no look-up


def crowded_window(step: Step, limits: Limits) -> str | None:
    """Describe a context that fills more of the window than it may. An unknown one never does."""
    context, share = step.context_tokens, limits.max_context_share
    if not context or share is None:
        return None
    if limits.context_window_tokens is None and context / SMALLEST_WINDOW_TOKENS <= share:
        return None
    window = window_of(step, limits)
    if not window or context / window <= share:
        return None
    return (
        f"the context fills {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def window_of(step: Step, limits: Limits) -> int | None:
    # A tool's own prompt may well go to another model than the one that the override describes.
    given = None if step.in_tool else limits.context_window_tokens
    return given or (_window_tokens(step.model) if step.model else None)


@lru_cache(maxsize=1024)
def _window_tokens(model: str) -> int | None:
    import genai_prices  # here, because it loads pydantic, an HTTP client and every price

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model).model.context_window
    except LookupError:
        return None
