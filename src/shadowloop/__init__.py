"""Record an LLM agent's loop, break runaways, and compare it with a candidate in shadow."""

from shadowloop.analytics.opening import open
from shadowloop.records.conduct import Conduct
from shadowloop.records.errors import ShadowloopError
from shadowloop.records.faults import Fault
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.sdk.annotate import annotate
from shadowloop.sdk.attach import attach
from shadowloop.sdk.breaker import Breaker, BreakerTripped
from shadowloop.sdk.decision import decision
from shadowloop.sdk.decorators import agent, model, tool
from shadowloop.sdk.guard import CallBlocked
from shadowloop.sdk.setup import configure, flush, stats
from shadowloop.sdk.shadow_app import shadow_app
from shadowloop.sdk.step import step
from shadowloop.sdk.tool_breaker import ToolBreaker, ToolUnavailable
from shadowloop.sdk.turn import Turn

__all__ = [
    "Breaker",
    "BreakerTripped",
    "CallBlocked",
    "Conduct",
    "Confirmation",
    "Fault",
    "Order",
    "Price",
    "Privacy",
    "ShadowloopError",
    "ToolBreaker",
    "ToolUnavailable",
    "Turn",
    "agent",
    "annotate",
    "attach",
    "configure",
    "decision",
    "flush",
    "model",
    "open",
    "shadow_app",
    "stats",
    "step",
    "tool",
]
