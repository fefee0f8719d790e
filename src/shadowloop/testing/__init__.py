"""Pytest fixtures with which users record their own agents and inject faults into them."""

import importlib
from typing import TYPE_CHECKING

from shadowloop.records.errors import require_server

if TYPE_CHECKING:
    from shadowloop.testing.faults import Faults
    from shadowloop.testing.recording import Recording

__all__ = ["Faults", "Recording"]


def __getattr__(name: str) -> object:
    """Import a class at its first use, since pytest imports this package in every test run."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_server(f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
