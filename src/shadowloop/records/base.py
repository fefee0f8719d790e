"""The decorator for frozen records, and ids that are derived from their input."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Make a dataclass that only mypy treats as frozen.

    One that Python freezes takes five times as long to create. Since nothing stops a change at run
    time, do not hand these records to users' code.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)


def derive_id(*parts: str | bytes) -> str:
    """Return 96 bits, in hex, that depend on every part and on where each one ends."""
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "big"))
        digest.update(data)
    return digest.hexdigest()


def is_derived_id(text: str) -> bool:
    """Return whether a text has the form of what `derive_id` returns, as a run's id does."""
    return re.fullmatch("[0-9a-fA-F]{24}", text) is not None
