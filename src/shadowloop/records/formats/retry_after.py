"""How long an HTTP server asks its client to wait."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime


def retry_after_s(headers: Mapping[str, str], now_s: float) -> float:
    """0 where it does not say. OpenAI and Azure add a finer header to HTTP's seconds or date."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if 0 <= (wait_s := float(headers.get(name, "")) * unit_s) < math.inf:
                return wait_s
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return 0.0
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_s, 0.0)
