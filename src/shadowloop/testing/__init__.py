"""What users test their own agents with: pytest fixtures, to record them and to inject faults."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shadowloop.testing.faults import Faults
    from shadowloop.testing.recording import Recording

__all__ = ["Faults", "Recording"]


def __getattr__(name: str) -> object:
    """They load DuckDB, and pytest imports this package in every project that has it installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
