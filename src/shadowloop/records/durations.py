"""Lengths of time, as people type them."""

import re
from datetime import timedelta

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")
_SHORT_UNITS = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


def read_duration(text: str) -> timedelta | None:
    """Of `90m`, `24h`, `7 days` and the like. None for anything else."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    if match is None:
        return None
    typed = _SHORT_UNITS.get(match[2], match[2])
    unit = next((unit for unit in _UNITS if unit.startswith(typed)), None)
    try:
        return timedelta(**{unit: float(match[1])}) if unit else None
    except OverflowError:
        return None
