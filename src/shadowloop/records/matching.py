"""The settings that decide whether two tool calls are the same call.

The server reads them from an agent's configuration. A candidate's process gets them with each
turn, so that both sides match calls in the same way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Tolerance:
    """How far a number may be from the reference's and still count as equal."""

    absolute: float = 0.0
    share: float = 0.0
    """A fraction of the reference's value."""


@dataclass(frozen=True)
class Comparator:
    """The user's function that compares a tool's arguments, and a digest of its code."""

    is_same: Callable[[str, Any, Any], bool]
    code: str


class MatchSettings(Protocol):
    """What the rules need to compare calls. The server's `AgentConfig` provides it."""

    @property
    def ignore_arguments(self) -> tuple[str, ...]:
        """Globs, as `tool.argument`, of the arguments that are left out of a comparison."""

    @property
    def unordered_arguments(self) -> tuple[str, ...]:
        """Globs of the lists whose order does not matter."""

    @property
    def tolerances(self) -> Mapping[str, Tolerance]:
        """The tolerances of numbers, by the glob of their argument."""

    @property
    def loaded_comparator(self) -> Comparator | None:
        """The user's comparator, if there is one."""

    @property
    def idempotency_keys(self) -> tuple[str, ...]:
        """Globs of the argument names that hold an idempotency key."""

    @property
    def idempotent_tools(self) -> tuple[str, ...]:
        """Globs of the tools that are safe to call twice."""


@dataclass(frozen=True)
class PlainMatchSettings:
    """`MatchSettings` for code that has no configuration file. The defaults compare exactly."""

    ignore_arguments: tuple[str, ...] = ()
    unordered_arguments: tuple[str, ...] = ()
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    loaded_comparator: Comparator | None = None
    idempotency_keys: tuple[str, ...] = ()
    idempotent_tools: tuple[str, ...] = ()
