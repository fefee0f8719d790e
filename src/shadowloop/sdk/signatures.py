"""The signature of a user's function, whatever its annotations name."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when asked for, and may name what only a type checker imports.
    _LENIENTLY: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _LENIENTLY: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for compiled code that has none."""
    try:
        return inspect.signature(function, **_LENIENTLY)
    except (TypeError, ValueError):
        return None
