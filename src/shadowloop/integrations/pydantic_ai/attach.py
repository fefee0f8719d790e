"""Records Pydantic AI agents and their models."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic_ai import AgentRun, AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.capabilities.abstract import (
    WrapRunHandler,
    WrapToolExecuteHandler,
    WrapToolValidateHandler,
)
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    RunCancelled,
    ToolFailed,
)
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import (
    REFUSALS,
    Attachment,
    activate,
    copy_with,
    record_annotations,
    refusal_message,
    suggest_conversation,
)
from shadowloop.integrations.clients import Body, ClientCall, begin_client_call, tool_request
from shadowloop.records.messages import MODALITIES
from shadowloop.sdk.decorators import try_begin, wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tracing.run import OpenRun, current_scope
from shadowloop.sdk.tracing.tools import parse_arguments


def attach(agent: object, options: AttachOptions) -> Any:
    """Return a recorded copy of an agent."""
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"attach takes a Pydantic AI Agent, not its {type(agent).__name__}.")
    overrides: Any = _AttachedAgent
    return copy_with(agent, overrides, _attachment=Attachment(options, agent.name or "agent"))


class _AttachedAgent(AbstractAgent[Any, Any]):
    _attachment: ClassVar[Attachment]

    @asynccontextmanager
    async def iter(self, *args: Any, **kwargs: Any) -> AsyncIterator[AgentRun[Any, Any]]:
        run = try_begin(self._attachment.begin_run)
        recorder = _Recorder(self._attachment, run)
        kwargs["capabilities"] = [*(kwargs.get("capabilities") or ()), recorder]
        original: Any = super()
        # The caller drives the graph from its own block, so that block is inside the run.
        with activate(run) if run else nullcontext():
            try:
                async with original.iter(*args, **kwargs) as agent_run:
                    recorder.agent_run = agent_run
                    yield agent_run
            except RunCancelled:
                if run:
                    run.end(error=asyncio.CancelledError())
                raise
        if run:
            run.end(error=_unfinished_error(agent_run.result))


def _unfinished_error(result: AgentRunResult[Any] | None) -> BaseException | None:
    if result is None:
        return GeneratorExit()
    return ApprovalRequired() if isinstance(result.output, DeferredToolRequests) else None


@dataclass
class _Recorder(AbstractCapability[Any]):
    """The capability that records one run. `run` is None if the agent joined its caller's run."""

    attachment: Attachment
    run: OpenRun | None
    agent_run: AgentRun[Any, Any] | None = None

    def get_wrapper_model(self, model: Model) -> Model:
        return _RecordedModel(model, self.attachment)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        suggest_conversation(ctx.conversation_id)
        run = self.run
        try:
            result = await handler()
        except BaseException as error:
            if run is None or not run.trip_replaces(error):
                raise
        if run is None or run.trip is None:
            return result
        return self._as_result(await run.resolve_trip_async(run.trip))

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
        handler: WrapToolValidateHandler,
    ) -> dict[str, Any]:
        """Record a rejected call as failed. Otherwise it would look like a write that was made."""
        try:
            return await handler(args)
        except (ValidationError, ModelRetry, ToolFailed) as error:
            chosen = args if isinstance(args, dict) else parse_arguments(args) or {}
            # A refusal can be ignored here, because the next model call is refused too.
            with suppress(*REFUSALS):
                if recorded := try_begin(self.attachment.begin_tool_call, call.tool_name, chosen):
                    recorded.end(error=error)
            raise

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        try:
            recorded = try_begin(self.attachment.begin_tool_call, call.tool_name, args)
        except REFUSALS as refusal:
            raise ToolFailed(refusal_message(refusal)) from None
        if recorded is None:
            return await handler(args)
        with activate(recorded):
            try:
                result = await handler(args)
            except (ApprovalRequired, CallDeferred):
                recorded.pause()
                raise
        recorded.end(result.return_value if isinstance(result, ToolReturn) else result)
        return result

    async def before_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        """Refuse an output function after a trip, since it can act as a tool can."""
        if scope := current_scope():
            scope.run.raise_if_tripped()
        return output

    def _as_result(self, fallback: object) -> AgentRunResult[Any]:
        """Return the fallback with the run's messages and usage, so that the chat can go on."""
        if isinstance(fallback, AgentRunResult):
            return fallback
        if self.agent_run is None:
            return AgentRunResult(fallback)
        state, deps = self.agent_run.ctx.state, self.agent_run.ctx.deps
        if isinstance(fallback, str):
            state.message_history.append(
                ModelResponse(
                    [TextPart(fallback)], run_id=state.run_id, conversation_id=state.conversation_id
                )
            )
        return AgentRunResult(fallback, _state=state, _new_message_index=deps.new_message_index)


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, attachment: Attachment) -> None:
        super().__init__(wrapped)
        self._attachment = attachment

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = wrap(self.wrapped.request, lambda args, _: self._begin(*args))
        response: ModelResponse = await request(messages, model_settings, model_request_parameters)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        request = messages, model_settings, model_request_parameters
        call = try_begin(self._begin, *request)
        opener = self.wrapped.request_stream(*request, run_context)
        if call is None:
            async with opener as stream:
                yield stream
            return
        try:
            async with AsyncExitStack() as opened:
                # Only the opening is inside the call: tools can start while the stream is open.
                with activate(call):
                    stream = await opened.enter_async_context(opener)
                yield stream
        except BaseException as error:
            call.end(error=error)
            raise
        response = never_raises(stream.get)()
        was_abandoned = response is None or response.state in ("incomplete", "interrupted")
        call.end(response, GeneratorExit() if was_abandoned else None)

    def _begin(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ClientCall | None:
        for tool in parameters.output_tools:
            # An output tool carries the answer, and changes nothing.
            self._attachment.set_default_effect(tool.name, "read")
        for tool in parameters.function_tools:
            # Older releases have an MCP tool's annotations only in its metadata.
            in_metadata = (tool.metadata or {}).get("annotations")
            record_annotations(tool.name, getattr(tool, "annotations", None) or in_metadata)
        history = list(messages)

        def as_request() -> Body:
            tools = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters_json_schema,
                }
                for tool in (*parameters.function_tools, *parameters.output_tools)
            ]
            return {
                **(settings or {}),
                "model": self.model_name,
                "system": getattr(history[-1], "instructions", None),
                "messages": [
                    converted for message in history for converted in _as_messages(message)
                ],
                "tools": tools,
            }

        return begin_client_call(self._attachment, as_request, _as_response)


def _as_messages(message: ModelMessage) -> Iterator[Body]:
    if not isinstance(message, ModelRequest):
        yield _as_decision(message)
        return
    for part in message.parts:
        if isinstance(part, SystemPromptPart):
            yield {"role": "system", "content": part.content}
        elif isinstance(part, UserPromptPart):
            yield {"role": "user", "content": part.content}
        elif isinstance(part, ToolReturnPart):
            yield {
                "role": "tool",
                "tool_call_id": part.tool_call_id,
                "content": part.model_response_str(),
                "is_error": part.outcome != "success",
            }


def _as_decision(response: ModelResponse) -> Body:
    requests = [
        tool_request(call.tool_call_id, call.tool_name, call.args) for call in response.tool_calls
    ]
    return {"role": "assistant", "content": response.text, "tool_calls": requests}


def _as_response(response: ModelResponse) -> Body:
    used, provided = response.usage, response.provider_details or {}
    counts = vars(used)
    usage = {
        "prompt_tokens": used.input_tokens,
        "completion_tokens": used.output_tokens,
        "cache_read_input_tokens": used.cache_read_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
        "cache_creation": {"ephemeral_1h_input_tokens": counts.get("cache_write_1h_tokens")},
        "server_tool_use": {"web_search_requests": counts.get("web_searches")},
        "prompt_tokens_details": {
            **{f"{kind}_tokens": counts.get(f"input_{kind}_tokens") for kind in MODALITIES},
            "cached_tokens_details": {
                f"{kind}_tokens": counts.get(f"cache_{kind}_read_tokens") for kind in MODALITIES
            },
        },
        "completion_tokens_details": {
            **{f"{kind}_tokens": counts.get(f"output_{kind}_tokens") for kind in MODALITIES},
            "reasoning_tokens": counts.get("output_reasoning_tokens") or None,
        },
        "service_tier": provided.get("service_tier") or provided.get("traffic_type"),
    }
    return {
        "message": _as_decision(response),
        "finish_reason": response.finish_reason,
        "model": response.model_name,
        "id": response.provider_response_id,
        # Pydantic AI reports unknown usage as 0.
        "usage": usage if used.input_tokens else None,
    }
