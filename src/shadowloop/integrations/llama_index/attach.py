"""Records LlamaIndex agents and their models."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import LLM, ChatMessage, ChatResponse
from llama_index.core.tools import AsyncBaseTool, FunctionTool, ToolOutput
from workflows import Context, Workflow
from workflows.errors import WorkflowCancelledByUser
from workflows.events import StopEvent
from workflows.handler import WorkflowHandler
from workflows.runtime.types.results import WaitingForEvent

from shadowloop.formats.values import fields, json_text
from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import (
    REFUSALS,
    Attachment,
    activate,
    copy_with,
    refusal_message,
    suggest_conversation,
)
from shadowloop.integrations.clients import Body, ClientCall, begin_client_call, tool_request
from shadowloop.sdk.decorators import try_begin, wrap
from shadowloop.sdk.errors import contained, never_raises
from shadowloop.sdk.tracing.run import OpenRun
from shadowloop.sdk.tracing.snapshots import is_data
from shadowloop.sdk.tracing.tool_call import OpenToolCall


def attach(agent: object, options: AttachOptions) -> Any:
    """Return a recorded copy of an agent or an `AgentWorkflow`."""
    if isinstance(agent, AgentWorkflow):
        attachment = Attachment(options, agent.root_agent)
        attachment.set_default_effect("handoff", "handoff")
        attached = _attached(agent, attachment)
        attached.agents = {name: copy.copy(member) for name, member in agent.agents.items()}
        for name, member in attached.agents.items():
            member.llm = _recorded_llm(member.llm, attachment, name)
    elif isinstance(agent, BaseWorkflowAgent):
        attachment = Attachment(options, agent.name)
        attached = _attached(agent, attachment)
        attached.llm = _recorded_llm(agent.llm, attachment, None)
    else:
        raise TypeError(
            "attach takes a LlamaIndex agent, such as a FunctionAgent, ReActAgent or "
            f"AgentWorkflow, not its {type(agent).__name__}."
        )
    return attached


def _attached(workflow: Workflow, attachment: Attachment) -> Any:
    # A subclass does not inherit the steps that were added to a class from outside it.
    added_steps = type(workflow)._step_functions
    attached = copy_with(
        workflow, _AttachedWorkflow, _attachment=attachment, _step_functions=added_steps
    )
    attached.runtime.track_workflow(attached)
    return attached


class _AttachedWorkflow(Workflow):
    _attachment: ClassVar[Attachment]

    def run(self, *args: Any, **kwargs: Any) -> WorkflowHandler:
        run = try_begin(self._attachment.begin_run)
        if run is None:
            return super().run(*args, **kwargs)
        with activate(run):
            handler = super().run(*args, **kwargs)
        self._end_run_with_handler(handler, run)
        return handler

    async def _init_context(self, ctx: Context, ev: Any) -> None:
        original: Any = super()
        await original._init_context(ctx, ev)
        memory = await ctx.store.get("memory", default=None)
        suggest_conversation(getattr(memory, "session_id", None))

    async def _call_tool(
        self, ctx: Context, tool: AsyncBaseTool, tool_input: dict[str, Any]
    ) -> ToolOutput:
        original: Callable[..., Awaitable[ToolOutput]] = cast(Any, super())._call_tool
        name = tool.metadata.get_name()
        try:
            call = try_begin(self._attachment.begin_tool_call, name, tool_input)
        except REFUSALS as refusal:
            message = refusal_message(refusal)
            return ToolOutput(
                content=message,
                tool_name=name,
                raw_input=tool_input,
                raw_output=message,
                is_error=True,
            )
        if call is None:
            return await original(ctx, tool, tool_input)
        with activate(call):
            try:
                output = await original(ctx, tool, tool_input)
            except WaitingForEvent:
                call.pause()
                raise
        _end_tool_call(call, tool, output)
        return output

    @never_raises
    def _end_run_with_handler(self, handler: WorkflowHandler, run: OpenRun) -> None:
        """End the run with the handler's result task, which every way of waiting awaits."""
        finished = handler._result_task

        def clean_up(task: asyncio.Task[StopEvent]) -> None:
            if task.cancelled():  # It may not even have begun.
                finished.cancel()
                run.end(error=asyncio.CancelledError())
            else:
                # Retrieve the exception, since a caller that only reads events never awaits it.
                task.exception()

        handler._result_task = asyncio.create_task(self._await_result(handler, finished, run))
        handler._result_task.add_done_callback(clean_up)

    async def _await_result(
        self, handler: WorkflowHandler, finished: asyncio.Task[StopEvent], run: OpenRun
    ) -> StopEvent:
        try:
            stop = await finished
        except WorkflowCancelledByUser:
            run.end(error=asyncio.CancelledError())
            raise
        except BaseException as error:
            run.end(error=error)
            if not run.trip_replaces(error):
                raise
        run.end()
        if run.trip is None:
            return stop
        await self._close_turn(handler.ctx)
        fallback = await run.resolve_trip_async(run.trip)
        if isinstance(fallback, str):
            fallback = await self._as_output(handler.ctx, fallback)
        handler._result = StopEvent(result=fallback)
        return handler._result

    async def _close_turn(self, ctx: Context) -> None:
        """Clear the stopped turn's scratchpad, which would otherwise follow the next question."""
        with contained("closing a stopped LlamaIndex turn"):
            speaker = await self._speaker(ctx)
            empty_output = AgentOutput(response=ChatMessage(), current_agent_name=speaker.name)
            await speaker.finalize(ctx, empty_output, await ctx.store.get("memory"))
            await ctx.store.set("current_tool_calls", [])

    async def _as_output(self, ctx: Context, fallback: str) -> AgentOutput:
        message = ChatMessage(role="assistant", content=fallback)
        output = AgentOutput(response=message, current_agent_name="")
        with contained("remembering a LlamaIndex agent's fallback"):
            output.current_agent_name = (await self._speaker(ctx)).name
            memory = await ctx.store.get("memory")
            await memory.aput(message)
        return output

    async def _speaker(self, ctx: Context) -> Any:
        if isinstance(self, AgentWorkflow):
            return self.agents[await ctx.store.get("current_agent_name")]
        return self


@never_raises
def _end_tool_call(call: OpenToolCall, tool: AsyncBaseTool, output: ToolOutput) -> None:
    if output.exception is not None:
        call.end(error=output.exception)
    elif output.is_error:
        call.fail(output.content)
    elif isinstance(tool, FunctionTool) and is_data(output.raw_output):
        call.end(output.raw_output)
    else:
        # A query engine's raw output holds every node that it read.
        call.end(output.content)


def _recorded_llm(llm: LLM, attachment: Attachment, node: str | None) -> LLM:
    return cast(LLM, copy_with(llm, _RecordedLLM, _attachment=attachment, _node=node))


class _RecordedLLM:
    """Overrides that record an LLM's calls. The methods that take tools call these in the end.

    It is not a subclass of `LLM`, since LlamaIndex would give each override a span of its own.
    """

    _attachment: ClassVar[Attachment]
    _node: ClassVar[str | None]

    async def achat(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        return await wrap(original.achat, self._begin_chat)(*args, **kwargs)

    async def astream_chat(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        return await wrap(original.astream_chat, self._begin_chat)(*args, **kwargs)

    async def astructured_predict(self, *args: Any, **kwargs: Any) -> Any:
        """Record a structured prediction, which some LLMs send without `achat`."""
        original: Any = super()
        return await wrap(original.astructured_predict, self._begin_prediction)(*args, **kwargs)

    def _begin_chat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ClientCall | None:
        messages = list(args[0] if args else kwargs["messages"])
        return self._begin_call(
            lambda: {**kwargs, "messages": list(map(_as_message, messages))}, _as_response
        )

    def _begin_prediction(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> ClientCall | None:
        output_class = args[0] if args else kwargs["output_cls"]
        # Some LLMs offer the output class as a tool.
        self._attachment.set_default_effect(output_class.__name__, "read")
        return self._begin_call(dict, lambda prediction: {"content": json_text(prediction)})

    def _begin_call(
        self, as_request: Callable[[], Body], as_response: Callable[[Any], Body]
    ) -> ClientCall | None:
        return begin_client_call(
            self._attachment,
            lambda: {"model": cast(LLM, self).metadata.model_name, **as_request()},
            as_response,
            self._node,
        )


def _as_message(message: ChatMessage) -> Body:
    requests = [
        tool_request(block.tool_call_id, block.tool_name, block.tool_kwargs)
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]
    return {
        "role": message.role.value,
        "content": message.content,
        "tool_calls": requests,
        "tool_call_id": message.additional_kwargs.get("tool_call_id"),
    }


def _as_response(response: ChatResponse) -> Body:
    """Convert a response. Its usage may be in either of two places."""
    usage = fields(response.raw).get("usage") or response.additional_kwargs
    tier = fields(response.raw).get("service_tier")
    return {"message": _as_message(response.message), "usage": usage, "service_tier": tier}
