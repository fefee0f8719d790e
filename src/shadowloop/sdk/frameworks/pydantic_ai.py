"""Pydantic AI: every way to run an agent goes through `iter`, which adds one capability."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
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
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturn
from pydantic_ai.models import Model
from pydantic_ai.tools import ToolDefinition

from shadowloop.sdk.frameworks.attachment import Attachment, Options
from shadowloop.sdk.frameworks.copies import copy_with
from shadowloop.sdk.frameworks.hooks import REFUSALS, inside, not_run, suggest_conversation
from shadowloop.sdk.frameworks.pydantic_ai_model import RecordedModel
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.run import OpenRun
from shadowloop.sdk.tool_arguments import parse_arguments
from shadowloop.sdk.wrapping import begun


def attach(agent: object, options: Options) -> Any:
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"attach takes a Pydantic AI Agent, not its {type(agent).__name__}.")
    overrides: Any = _AttachedAgent
    return copy_with(agent, overrides, _attachment=Attachment(options, agent.name or "agent"))


class _AttachedAgent(AbstractAgent[Any, Any]):
    _attachment: ClassVar[Attachment]

    @asynccontextmanager
    async def iter(self, *args: Any, **kwargs: Any) -> AsyncIterator[AgentRun[Any, Any]]:
        run = begun(self._attachment.begin_run)
        recorder = _Recorder(self._attachment, run)
        kwargs["capabilities"] = [*(kwargs.get("capabilities") or ()), recorder]
        plain: Any = super()
        # The caller drives the graph from its own block, so that block is inside the run.
        with inside(run) if run else nullcontext():
            try:
                async with plain.iter(*args, **kwargs) as agent_run:
                    recorder.agent_run = agent_run
                    yield agent_run
            except RunCancelled:
                if run:
                    run.end(error=asyncio.CancelledError())
                raise
        if run:
            run.end(error=_why_unfinished(agent_run.result))


def _why_unfinished(result: AgentRunResult[Any] | None) -> BaseException | None:
    if result is None:
        return GeneratorExit()
    return ApprovalRequired() if isinstance(result.output, DeferredToolRequests) else None


@dataclass
class _Recorder(AbstractCapability[Any]):
    """Serves one run. `run` is None where the agent is part of the run that called it."""

    attachment: Attachment
    run: OpenRun | None
    agent_run: AgentRun[Any, Any] | None = None

    def get_wrapper_model(self, model: Model) -> Model:
        return RecordedModel(model, self.attachment)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        suggest_conversation(ctx.conversation_id)
        run = self.run
        try:
            result = await handler()
        except BaseException as error:
            if run is None or not run.overrides(error):
                raise
        if run is None or run.trip is None:
            return result
        return self._as_result(await run.answer_async(run.trip))

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
        handler: WrapToolValidateHandler,
    ) -> dict[str, Any]:
        """A rejected call has failed. Unrecorded, it would pass for a write that was made."""
        try:
            return await handler(args)
        except (ValidationError, ModelRetry, ToolFailed) as error:
            chosen = args if isinstance(args, dict) else parse_arguments(args) or {}
            with suppress(*REFUSALS):  # the next model call is refused in its turn
                if recorded := begun(self.attachment.begin_tool_call, call.tool_name, chosen):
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
            recorded = begun(self.attachment.begin_tool_call, call.tool_name, args)
        except REFUSALS as refusal:
            raise ToolFailed(not_run(refusal)) from None
        if recorded is None:
            return await handler(args)
        with inside(recorded):
            try:
                result = await handler(args)
            except (ApprovalRequired, CallDeferred):
                recorded.pause()
                raise
        recorded.end(result.return_value if isinstance(result, ToolReturn) else result)
        return result

    async def before_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        """An output function can act on the world as a tool can."""
        if scope := current_scope.get():
            scope.run.refuse_if_tripped()
        return output

    def _as_result(self, fallback: object) -> AgentRunResult[Any]:
        """The result keeps the run's messages and usage, so that the conversation can go on."""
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
