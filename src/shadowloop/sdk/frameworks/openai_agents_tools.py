"""The tool calls and handoffs of an attached run of the Agents SDK."""

from collections.abc import Mapping, Sequence
from typing import Any

from agents import HandoffOutputItem, ItemHelpers
from agents import tool as tool_module
from agents.mcp.util import MCPUtil
from agents.run_internal import tool_execution, turn_resolution

from shadowloop.records.formats import responses
from shadowloop.records.formats.values import fields
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.frameworks.openai_agents_run import RunnerCall
from shadowloop.sdk.frameworks.patches import Patch, recorded_by, tool_recorded_by
from shadowloop.sdk.frameworks.relay import Outcome, Relay
from shadowloop.sdk.guard import CallBlocked
from shadowloop.sdk.tool_arguments import parse_arguments
from shadowloop.sdk.tool_call import ToolError
from shadowloop.sdk.wrapping import wrap


class FunctionCall(Relay):
    """A call of a function tool. MCP servers' tools and agents as tools are function tools too."""

    is_error_result = False

    def __init__(self, call: Activity, request: Any) -> None:
        super().__init__(call)
        self._request = request

    def is_stream(self, result: object) -> bool:
        return False

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        if error is not None:
            return None, error
        output = result.output
        # The framework sends these as content, and anything else as its `str`.
        if ItemHelpers._convert_tool_output_as_structured(output) is not None:
            output = _shown(ItemHelpers.tool_call_output_item(self._request, output))
        failed = self.is_error_result or result.is_sdk_generated_error
        return output, ToolError(output) if failed else None


class _HandoffCall(Relay):
    def __init__(self, call: Activity, step_items: Sequence[Any]) -> None:
        super().__init__(call)
        self._step_items = step_items

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        """The handoff's output is the last item that was added to the step."""
        if error is not None:
            return None, error
        output = self._step_items[-1]
        shown = _shown(output.raw_item)
        return shown, None if isinstance(output, HandoffOutputItem) else ToolError(shown)


def _shown(output_item: object) -> str:
    return responses.read_input([output_item])[0].results[0].content


def _begin_function(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Activity | None:
    run = RunnerCall.current()
    if run is None:
        return None
    arguments = parse_arguments(kwargs["arguments"]) or {}
    call = run.attachment.begin_tool_call(kwargs["function_tool"].name, arguments)
    return call and FunctionCall(call, kwargs["context"].tool_call)


def _as_output(blocked: CallBlocked, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return tool_module._FunctionToolInvocationResult(str(blocked), is_sdk_generated_error=True)


def _begin_handoff(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Activity | None:
    run = RunnerCall.current()
    if run is None:
        return None
    request = kwargs["run_handoffs"][0].tool_call  # the runner ignores any others
    run.attachment.assume(request.name, "handoff")
    call = run.attachment.begin_tool_call(request.name, parse_arguments(request.arguments) or {})
    return call and _HandoffCall(call, kwargs["new_step_items"])


def _note_exception(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The tool raised, and the framework is about to turn that into a message for the model."""
    if call := FunctionCall.current():
        call.noted = kwargs["error"]


def _note_mcp_result(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Only here does the framework pass on the server's whole result, with its error flag."""
    if call := FunctionCall.current():
        result = fields(kwargs["result"])
        call.is_error_result = bool(result.get("is_error") or result.get("isError"))


PATCHES = (
    Patch(
        tool_execution,
        "_invoke_function_tool_with_metadata",
        tool_recorded_by(_begin_function, _as_output),
    ),
    Patch(turn_resolution, "execute_handoffs", recorded_by(_begin_handoff)),
    Patch(
        tool_module,
        "maybe_invoke_function_tool_failure_error_function",
        recorded_by(_note_exception),
    ),
    Patch(
        MCPUtil,
        "_extract_custom_data",
        lambda method: classmethod(wrap(method.__func__, _note_mcp_result)),
    ),
)
