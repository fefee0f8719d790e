"""Rules about what must happen before a tool is called. The SDK can enforce them."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.records.runs import check_rule_name
from shadowloop.records.settings import check_pattern


@dataclass(frozen=True, kw_only=True)
class Order:
    """A rule that a tool in `then` may be called only after one in `first` has succeeded.

    Both take names or globs, as in `Order(first="get_order", then="refund", same="order_id")`.
    """

    first: str | Sequence[str]
    """The tools of which one must have succeeded earlier."""

    then: str | Sequence[str]
    """The tools that need that earlier call."""

    same: str | Sequence[str] = ()
    """The arguments that must be equal in the two calls."""

    unless: str | None = None
    """A pattern for results of `first` that do not count. By default, those that read as errors."""

    name: str = "order"
    """The rule's name in findings."""

    def __post_init__(self) -> None:
        _check(self.name, {"first": self.first, "then": self.then}, {"unless": self.unless})


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    """A rule that `tools` may be called only when the user's last message agrees with the agent."""

    tools: str | Sequence[str]
    """The names or globs of the tools that need the user's agreement."""

    mentions: str | Sequence[str] = ()
    """The arguments whose values must appear in the agent's question or the user's answer."""

    agrees: str | None = None
    """A regular expression that replaces the built-in English words of agreement."""

    name: str = "confirmation"
    """The rule's name in findings."""

    def __post_init__(self) -> None:
        _check(self.name, {"tools": self.tools}, {"agrees": self.agrees})


def listed(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return one name or several as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


def _check(
    name: str, tools: dict[str, str | Sequence[str]], patterns: dict[str, str | None]
) -> None:
    check_rule_name(name)
    for key, names in tools.items():
        if not names or not all(isinstance(tool, str) and tool for tool in listed(names)):
            raise ValueError(f'"{key}" takes the name of a tool, or a list of them')
    for key, pattern in patterns.items():
        try:
            if pattern:
                check_pattern(pattern)
        except ValueError as error:
            raise ValueError(f'"{key}": {error}') from None
