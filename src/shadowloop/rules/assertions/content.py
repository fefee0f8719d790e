"""The table of the assertions that read what an agent said and passed to its tools."""

from shadowloop.records.config import Agent
from shadowloop.rules.assertions.check import Check


def content_checks(agent: Agent) -> list[Check]:
    return []
