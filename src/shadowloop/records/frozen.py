"""Records that are made for every span."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """A dataclass that mypy holds frozen. One that Python freezes takes five times as long to make.

    Give users' code none of these.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)
