"""Prices that users give for models, and the amounts that budgets assume without them."""

import math
import re
from dataclasses import asdict, dataclass

import orjson


@dataclass(frozen=True, kw_only=True)
class Price:
    """A model's price, in US dollars for a million tokens. Cached tokens default to `input`."""

    input: float
    """The price of input tokens."""

    output: float
    """The price of output tokens, which include reasoning tokens."""

    cache_read: float | None = None
    """The price of input tokens that are read from the cache."""

    cache_write: float | None = None
    """The price of input tokens that are written to the cache."""

    cache_write_1h: float | None = None
    """The price of those that are written for an hour. It defaults to `cache_write`."""

    def __post_init__(self) -> None:
        for name, usd in asdict(self).items():
            if usd is not None and not 0 <= usd < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {usd!r}")


DEFAULT_BUDGET_USD = 20.0
"""The daily budget of each candidate or judge, and the budget of each candidate in a replay."""


ASSUMED_PRICE = Price(input=15, output=75)
"""What a model with no known price counts against a budget. Few listed models cost more."""

# The demo's scripted models have built-in prices, so that every command reads its runs alike.
LIVE_MODEL = "shadowloop-demo-v1"
EQUAL_MODEL = "shadowloop-demo-mini"
CARELESS_MODEL = "shadowloop-demo-nano"

DEMO_PRICES = {
    LIVE_MODEL: Price(input=2.0, output=8.0),
    EQUAL_MODEL: Price(input=0.4, output=1.6),
    CARELESS_MODEL: Price(input=0.1, output=0.4),
}


def assumed_price_note(model: str) -> str:
    """Return the sentence that says that an amount is assumed, and how to give the price."""
    return (
        f'"{model}" has no known price, so budgets assume ${ASSUMED_PRICE.input:g} a million '
        f"tokens of input and ${ASSUMED_PRICE.output:g} of output; give input and output under "
        f"{table_name('prices', model)}, or 0 for both if the model is local"
    )


def table_name(*keys: str) -> str:
    """Return the heading of a table of the configuration, as it is written in TOML."""
    written = (
        key if re.fullmatch(r"[\w-]+", key, re.ASCII) else orjson.dumps(key).decode()
        for key in keys
    )
    return f"[{'.'.join(written)}]"


def usd_text(usd: float) -> str:
    """Return an amount with enough digits that a small one does not show as zero."""
    return f"${usd:,.2f}" if usd >= 1 or usd == 0 else f"${usd:.{4 if usd >= 0.001 else 6}f}"


def cost_clause(usd: float, *, is_estimate: bool) -> str:
    """Return the end of a summary, which says what the work cost."""
    if is_estimate:
        return f", at an unknown cost that counts as {usd_text(usd)} against the budget"
    return f", for {usd_text(usd)}" if usd else ""
