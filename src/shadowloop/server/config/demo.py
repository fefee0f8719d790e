"""The demo agent's settings, which are built in so that every command reads its runs alike.

They name no candidate, endpoint or code. A later `serve` therefore has nothing to call.
"""

from typing import Any

DEMO_AGENT = "demo-support"

DEMO_TABLE: dict[str, Any] = {
    # The demo's conversations are over when it ends, and no more will come.
    "gate": {"settle_after_s": 0, "stale_after_s": False},
    "breaker": {"context_window_tokens": 4096},
    "assertions": {"confirmation": [{"tools": "refund"}]},
    "failure_cost_usd": 6.5,
}
