"""Records the model calls, tool calls and handoffs of an attached run of the Agents SDK.

OpenAI's two models are recorded as their request goes to the client, where it is complete. Any
other `Model` is recorded from the arguments that it is given.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agents import (
    Agent,
    Handoff,
    HandoffOutputItem,
    ItemHelpers,
    Model,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
)
from agents import tool as tool_module
from agents.mcp.util import MCPUtil
from agents.models.openai_responses import Converter, OpenAIResponsesWSModel
from agents.run_internal import run_loop, tool_execution, turn_resolution

from shadowloop.formats import responses
from shadowloop.formats.values import fields
from shadowloop.integrations.attachment import (
    CallOutcome,
    FrameworkCall,
    record_annotations,
    recorded_by,
    tool_recorded_by,
)
from shadowloop.integrations.openai_agents.run import RunnerCall
from shadowloop.records.messages import Reply
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import Patch
from shadowloop.sdk.tool_guards import CallBlocked
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import ModelRequest, read_body
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tools import ToolError, parse_arguments

_MODEL_ARGUMENTS = (
    "system_instructions",
    "input",
    "model_settings",
    "tools",
    "output_schema",
    "handoffs",
)


def _begin(
    build_request: Callable[[], Mapping[str, Any]],
    provider: str | None = "openai",
    read_reply: Callable[[Any], Reply] | None = None,
) -> OpenModelCall | None:
    run = RunnerCall.current()
    if run is None:
        return None
    return run.begin_model_call(_read(build_request), provider, read_reply, run.speaker)


@never_raises
def _read(build_request: Callable[[], Mapping[str, Any]]) -> ModelRequest | None:
    scope = current_scope()
    return read_body(build_request(), scope.run.memo) if scope else None


class _RecordedClient:
    """An OpenAI client, or a part of one, whose `create` methods are recorded."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if name == "create":
            return wrap(member, lambda args, request: _begin(lambda: request))
        return _RecordedClient(member) if name in ("chat", "completions", "responses") else member

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__


def _recording_client(get_client: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_client)
    def get_recorded_client(model: Any) -> Any:
        client = get_client(model)
        is_recorded = RunnerCall.current() and not isinstance(model, OpenAIResponsesWSModel)
        return _RecordedClient(client) if is_recorded else client

    return get_recorded_client


def _begin_fetch(args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpenModelCall | None:
    """Begin a call that bypasses the client's `create`: a Responses stream, or a WebSocket call."""
    model = args[0]
    if not kwargs.get("stream") and not isinstance(model, OpenAIResponsesWSModel):
        return None
    return _begin(lambda: model._build_response_create_kwargs(*args[1:], **kwargs))


class _ModelStream(FrameworkCall):
    inner: OpenModelCall

    def is_stream(self, result: object) -> bool:
        return self.inner.is_stream(result)

    @never_raises
    def add_item(self, item: Any) -> None:
        """Pass on an event. A last one built from chat chunks lacks the status, so add that."""
        if item.type == "response.completed" and item.response.status is None:
            item = {"type": item.type, "response": {**fields(item.response), "status": "completed"}}
        self.inner.add_item(item)


class _ModelProxy:
    """Records a `Model` whose own request cannot be seen, such as LiteLLM's."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.get_response = wrap(model.get_response, self._begin)
        self.stream_response = wrap(
            model.stream_response, functools.partial(self._begin, stream=True)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _begin(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], stream: bool = False
    ) -> BaseSpan | None:
        given = bind_arguments(_MODEL_ARGUMENTS, args, kwargs)
        call = _begin(lambda: self._request(given) | {"stream": stream}, None, _read_model_response)
        return _ModelStream(call) if call and stream else call

    def _request(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """Return the request that a Responses model would send for these arguments."""
        settings = call["model_settings"]
        return {
            **fields(settings),
            "model": getattr(self._model, "model", None),
            "instructions": call["system_instructions"],
            "input": call["input"],
            "tools": Converter.convert_tools(call["tools"], call["handoffs"]).tools,
            "tool_choice": Converter.convert_tool_choice(settings.tool_choice),
            "text": Converter.get_response_format(call["output_schema"]),
            "previous_response_id": call.get("previous_response_id"),
            "conversation": call.get("conversation_id"),
            "prompt": call.get("prompt"),
            **(settings.extra_args or {}),
        }


def _read_model_response(response: Any) -> Reply:
    if response is None:
        return Reply()
    is_reported = response.usage.input_tokens or response.usage.output_tokens
    return responses.parse_response(
        {
            "id": response.response_id,
            "status": "completed",
            "output": response.output,
            "usage": response.usage if is_reported else None,
        }
    )


def _recording_model(get_model: Callable[..., Model]) -> Callable[..., Any]:
    @functools.wraps(get_model)
    def get_recorded_model(agent: Agent[Any], *args: Any, **kwargs: Any) -> Any:
        model = get_model(agent, *args, **kwargs)
        run = RunnerCall.current()
        return (_prepare(run, agent, model) if run else None) or model

    return get_recorded_model


@never_raises
def _prepare(run: RunnerCall, agent: Agent[Any], model: Model) -> _ModelProxy | None:
    """Record who is speaking and its handoffs. Return a proxy if the model needs one."""
    run.speaker = agent.name
    for handoff in agent.handoffs:
        tool = (
            handoff.tool_name
            if isinstance(handoff, Handoff)
            else Handoff.default_tool_name(handoff)
        )
        run.attachment.set_default_effect(tool, "handoff")
    # A subclass may bypass the patches, so it gets a proxy, which defers to them if it does not.
    if type(model) in (OpenAIChatCompletionsModel, OpenAIResponsesModel, OpenAIResponsesWSModel):
        return None
    # The runner cleans up once after each model object that it has been given.
    if id(model) not in run.model_proxies:
        run.model_proxies[id(model)] = _ModelProxy(model)
    proxy: _ModelProxy = run.model_proxies[id(model)]
    return proxy


MODEL_PATCHES = (
    Patch(run_loop, "get_model", _recording_model),
    Patch(OpenAIChatCompletionsModel, "_get_client", _recording_client),
    Patch(OpenAIResponsesModel, "_get_client", _recording_client),
    Patch(OpenAIResponsesModel, "_fetch_response", recorded_by(_begin_fetch)),
    Patch(OpenAIResponsesWSModel, "_fetch_response", recorded_by(_begin_fetch)),
)


class FunctionCall(FrameworkCall):
    """A call of a function tool. MCP servers' tools and agents as tools are function tools too."""

    is_error_result = False

    def __init__(self, call: BaseSpan, request: Any) -> None:
        super().__init__(call)
        self._request = request

    def is_stream(self, result: object) -> bool:
        return False

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        if error is not None:
            return None, error
        output = result.output
        # The framework sends these as content, and anything else as its `str`.
        if ItemHelpers._convert_tool_output_as_structured(output) is not None:
            output = _output_text(ItemHelpers.tool_call_output_item(self._request, output))
        failed = self.is_error_result or result.is_sdk_generated_error
        return output, ToolError(output) if failed else None


class _HandoffCall(FrameworkCall):
    def __init__(self, call: BaseSpan, step_items: Sequence[Any]) -> None:
        super().__init__(call)
        self._step_items = step_items

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        """Return the handoff's output, which is the last item that was added to the step."""
        if error is not None:
            return None, error
        output = self._step_items[-1]
        text = _output_text(output.raw_item)
        return text, None if isinstance(output, HandoffOutputItem) else ToolError(text)


def _output_text(output_item: object) -> str:
    return responses.parse_input([output_item])[0].results[0].content


def _begin_function(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
    run = RunnerCall.current()
    if run is None:
        return None
    arguments = parse_arguments(kwargs["arguments"]) or {}
    tool = kwargs["function_tool"]
    record_annotations(tool.name, getattr(tool, "_mcp_annotations", None))
    call = run.attachment.begin_tool_call(tool.name, arguments)
    return call and FunctionCall(call, kwargs["context"].tool_call)


def _as_output(blocked: CallBlocked, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return tool_module._FunctionToolInvocationResult(str(blocked), is_sdk_generated_error=True)


def _begin_handoff(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
    run = RunnerCall.current()
    if run is None:
        return None
    request = kwargs["run_handoffs"][0].tool_call  # The runner ignores any others.
    run.attachment.set_default_effect(request.name, "handoff")
    call = run.attachment.begin_tool_call(request.name, parse_arguments(request.arguments) or {})
    return call and _HandoffCall(call, kwargs["new_step_items"])


def _on_tool_exception(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Keep a tool's exception, which the framework is about to turn into a message."""
    if call := FunctionCall.current():
        call.pending_error = kwargs["error"]


def _on_mcp_result(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Keep an MCP result's error flag, which the framework passes on only here."""
    if call := FunctionCall.current():
        result = fields(kwargs["result"])
        call.is_error_result = bool(result.get("is_error") or result.get("isError"))


TOOL_PATCHES = (
    Patch(
        tool_execution,
        "_invoke_function_tool_with_metadata",
        tool_recorded_by(_begin_function, _as_output),
    ),
    Patch(turn_resolution, "execute_handoffs", recorded_by(_begin_handoff)),
    Patch(
        tool_module,
        "maybe_invoke_function_tool_failure_error_function",
        recorded_by(_on_tool_exception),
    ),
    Patch(MCPUtil, "_extract_custom_data", recorded_by(_on_mcp_result)),
)
