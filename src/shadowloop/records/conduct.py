"""A run as an assertion written in Python is given it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shadowloop.records.runs import Effect, Status


@dataclass(frozen=True)
class Line:
    """A message of the user's or a reply. `step` is None in history that was not recorded."""

    step: int | None
    by: str
    text: str


@dataclass(frozen=True)
class Call:
    """`arguments` is empty where they were not captured, or are no JSON object."""

    step: int | None
    tool: str
    arguments: Mapping[str, Any]
    result: str | None
    failed: bool | None
    effect: Effect | None


@dataclass(frozen=True)
class Conduct:
    """`events` are the run's own, in order. `earlier` are those of its conversation before it."""

    agent: str
    version: str | None
    status: Status | None
    success: bool | None
    labels: Mapping[str, str]
    events: tuple[Line | Call, ...]
    earlier: tuple[Line | Call, ...]

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    @property
    def replies(self) -> list[Line]:
        return self._lines("agent")

    @property
    def user_messages(self) -> list[Line]:
        return self._lines("user")

    def _lines(self, by: str) -> list[Line]:
        return [event for event in self.events if isinstance(event, Line) and event.by == by]
