"""Record an LLM agent's loop, break runaways, and compare it with a candidate in shadow."""

from shadowloop.integrations.attach import attach
from shadowloop.opening import open
from shadowloop.records.errors import ShadowloopError
from shadowloop.records.events import Conduct
from shadowloop.records.faults import Fault
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.sdk.annotations import annotate, decision, step
from shadowloop.sdk.breaker import Breaker, BreakerTripped
from shadowloop.sdk.configure import configure, flush, stats
from shadowloop.sdk.decorators import agent, tool
from shadowloop.sdk.feedback import collect_run_ids, feedback, run_id
from shadowloop.sdk.model_decorator import model
from shadowloop.sdk.shadow_app import shadow_app
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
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
    "collect_run_ids",
    "configure",
    "decision",
    "feedback",
    "flush",
    "model",
    "open",
    "run_id",
    "shadow_app",
    "stats",
    "step",
    "tool",
]
