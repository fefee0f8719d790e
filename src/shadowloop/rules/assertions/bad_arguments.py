"""A call that its tool cannot take: not offered, not JSON, or against the offered schema."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event, Prompted
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.identifiers import CUT_MARK
from shadowloop.rules.assertions.offers import offered
from shadowloop.rules.assertions.results import has_worked
from shadowloop.rules.assertions.schemas import breach


class BadArgumentsCheck(Check):
    judges = (Called,)

    def __init__(self, agent: Agent) -> None:
        self._tools: str | None = None

    def judge(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, Called) or event.call.origin != "model":
            return
        call = event.call
        if fault := self._fault(call):
            detail = f"{call.tool} {fault}"
            yield broken(
                call.step, "bad_arguments", detail, tool=call.tool, arguments=quote(call.arguments)
            )

    def hear(self, event: Event) -> None:
        if isinstance(event, Prompted):
            self._tools = event.shown.tools

    def _fault(self, call: ToolCall) -> str | None:
        tools = offered(self._tools or "")
        definition = tools.get(call.tool)
        # A provider's own tool, such as an MCP server, is called by names that are not listed.
        if definition is None and self._lists_all(tools):
            is_answered = call.executed and call.result is not None and has_worked(call)
            return None if is_answered and self._has_alias(call.tool) else "was not offered"
        if call.arguments is None or CUT_MARK in call.arguments:
            return None
        if definition and not _is_function(definition):
            return None
        try:
            arguments = json.loads(call.arguments.strip() or "{}")
        except RecursionError:
            return None
        except ValueError as error:
            takes_json = definition or call.arguments.lstrip().startswith("{")
            return f"was called with malformed JSON: {error}" if takes_json else None
        if definition and (fault := breach(self._tools or "", call.tool, arguments)):
            return f"was called against its schema: {quote(fault)}"
        return None

    def _lists_all(self, tools: Mapping[str, Mapping[str, Any]]) -> bool:
        is_cut = CUT_MARK in (self._tools or "")
        return bool(tools) and not is_cut and all(map(_is_function, tools.values()))

    def _has_alias(self, tool: str) -> bool:
        """Frameworks put a server's or a namespace's name before a tool's."""
        return any(
            name.endswith(tool) or tool.endswith(name) for name in offered(self._tools or "")
        )


def _is_function(definition: Mapping[str, Any]) -> bool:
    return bool(definition.get("type", "function") == "function")
