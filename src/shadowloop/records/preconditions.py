"""What must have happened before a tool is called. The SDK can enforce these, so they are plain."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.records.runs import check_rule_name
from shadowloop.records.settings import check_pattern


@dataclass(frozen=True, kw_only=True)
class Order:
    """A tool in `then` may be called only after one in `first` has succeeded. Both take globs.

    `same` names arguments that must be equal in the two calls. A call of `first` does not count if
    its result matches `unless`, or by default if the result begins as an error does.
    """

    first: str | Sequence[str]
    then: str | Sequence[str]
    same: str | Sequence[str] = ()
    unless: str | None = None
    name: str = "order"

    def __post_init__(self) -> None:
        _check(self.name, {"first": self.first, "then": self.then}, {"unless": self.unless})


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    """These tools may be called only when the user's last message agrees to what the agent said.

    `mentions` names arguments whose values must stand in that exchange. `agrees` is a regular
    expression that takes the place of the built-in English words of agreement.
    """

    tools: str | Sequence[str]
    mentions: str | Sequence[str] = ()
    agrees: str | None = None
    name: str = "confirmation"

    def __post_init__(self) -> None:
        _check(self.name, {"tools": self.tools}, {"agrees": self.agrees})


def listed(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check(
    name: str, tools: dict[str, str | Sequence[str]], patterns: dict[str, str | None]
) -> None:
    check_rule_name(name)
    for key, names in tools.items():
        if not names or not all(isinstance(each, str) and each for each in listed(names)):
            raise ValueError(f'"{key}" takes the name of a tool, or a list of them')
    for key, pattern in patterns.items():
        try:
            if pattern:
                check_pattern(pattern)
        except ValueError as error:
            raise ValueError(f'"{key}": {error}') from None
