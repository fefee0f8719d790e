"""How much of its model's context window a step fills, by the windows in genai-prices."""

from functools import lru_cache
from typing import NamedTuple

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


def full_window(step: Step, first_context: int, limits: Limits) -> str | None:
    """Describe a context that has grown to the end of the window since `first_context`.

    A run that began there did not run away, so a long conversation is not stopped turn after turn.
    """
    context, share = step.context_tokens, limits.stop_context_share
    if not context or share is None:
        return None
    window = limits.context_window_tokens
    if window is None and step.model and context / SMALLEST_WINDOW_TOKENS > share:
        known = _known_window(step.model)
        window = None if known.can_be_larger else known.tokens
    if not window or not first_context / window <= share < context / window:
        return None
    return (
        f"the context grew to {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def window_of(step: Step, limits: Limits) -> int | None:
    # A tool's own prompt may well go to another model than the one that the override describes.
    given = None if step.in_tool else limits.context_window_tokens
    return given or (_known_window(step.model).tokens if step.model else None)


class _Window(NamedTuple):
    tokens: int | None = None
    can_be_larger: bool = False
    """Whether the model has a price for prompts beyond `tokens`, so that some users have more."""


@lru_cache(maxsize=1024)
def _known_window(model: str) -> _Window:
    import genai_prices  # here, because it loads pydantic, an HTTP client and every price

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model)
    except LookupError:
        return _Window()
    tokens = found.model.context_window
    tiers = getattr(vars(found.model_price).get("input_mtok"), "tiers", ())
    return _Window(tokens, tokens is not None and any(tier.start >= tokens for tier in tiers))
