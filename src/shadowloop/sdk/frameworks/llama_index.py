"""LlamaIndex: an agent is a workflow, whose tasks inherit the run in which they are started."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, cast

from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import AsyncBaseTool, FunctionTool, ToolOutput
from workflows import Context, Workflow
from workflows.errors import WorkflowCancelledByUser
from workflows.events import StopEvent
from workflows.handler import WorkflowHandler
from workflows.runtime.types.results import WaitingForEvent

from shadowloop.sdk.boundary import contained, guarded
from shadowloop.sdk.frameworks.attachment import Attachment, Options
from shadowloop.sdk.frameworks.copies import copy_with
from shadowloop.sdk.frameworks.hooks import REFUSALS, inside, not_run, suggest_conversation
from shadowloop.sdk.frameworks.llama_index_model import recorded_llm
from shadowloop.sdk.run import OpenRun
from shadowloop.sdk.snapshots import is_data
from shadowloop.sdk.tool_call import ToolCall
from shadowloop.sdk.wrapping import begun


def attach(agent: object, options: Options) -> Any:
    if isinstance(agent, AgentWorkflow):
        attachment = Attachment(options, agent.root_agent)
        attachment.assume("handoff", "handoff")
        attached = _attached(agent, attachment)
        attached.agents = {name: copy.copy(member) for name, member in agent.agents.items()}
        for name, member in attached.agents.items():
            member.llm = recorded_llm(member.llm, attachment, name)
    elif isinstance(agent, BaseWorkflowAgent):
        attachment = Attachment(options, agent.name)
        attached = _attached(agent, attachment)
        attached.llm = recorded_llm(agent.llm, attachment, None)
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
        run = begun(self._attachment.begin_run)
        if run is None:
            return super().run(*args, **kwargs)
        with inside(run):
            handler = super().run(*args, **kwargs)
        self._follow(handler, run)
        return handler

    async def _init_context(self, ctx: Context, ev: Any) -> None:
        plain: Any = super()
        await plain._init_context(ctx, ev)
        memory = await ctx.store.get("memory", default=None)
        suggest_conversation(getattr(memory, "session_id", None))

    async def _call_tool(
        self, ctx: Context, tool: AsyncBaseTool, tool_input: dict[str, Any]
    ) -> ToolOutput:
        plain: Callable[..., Awaitable[ToolOutput]] = cast(Any, super())._call_tool
        name = tool.metadata.get_name()
        try:
            call = begun(self._attachment.begin_tool_call, name, tool_input)
        except REFUSALS as refusal:
            said = not_run(refusal)
            return ToolOutput(
                content=said, tool_name=name, raw_input=tool_input, raw_output=said, is_error=True
            )
        if call is None:
            return await plain(ctx, tool, tool_input)
        with inside(call):
            try:
                output = await plain(ctx, tool, tool_input)
            except WaitingForEvent:
                call.pause()
                raise
        _end_tool_call(call, tool, output)
        return output

    @guarded
    def _follow(self, handler: WorkflowHandler, run: OpenRun) -> None:
        """Every way of waiting for a handler waits for this task, and the run ends with it."""
        finished = handler._result_task

        def clean_up(settled: asyncio.Task[StopEvent]) -> None:
            if settled.cancelled():  # possibly before it began
                finished.cancel()
                run.end(error=asyncio.CancelledError())
            else:
                settled.exception()  # a caller that only reads events need not await the handler

        handler._result_task = asyncio.create_task(self._settle(handler, finished, run))
        handler._result_task.add_done_callback(clean_up)

    async def _settle(
        self, handler: WorkflowHandler, finished: asyncio.Task[StopEvent], run: OpenRun
    ) -> StopEvent:
        try:
            stop = await finished
        except WorkflowCancelledByUser:
            run.end(error=asyncio.CancelledError())
            raise
        except BaseException as error:
            run.end(error=error)
            if not run.overrides(error):
                raise
        run.end()
        if run.trip is None:
            return stop
        await self._close_turn(handler.ctx)
        answer = await run.answer_async(run.trip)
        if isinstance(answer, str):
            answer = await self._as_output(handler.ctx, answer)
        handler._result = StopEvent(result=answer)
        return handler._result

    async def _close_turn(self, ctx: Context) -> None:
        """Clear the stopped turn's notes, which would otherwise follow the next question."""
        with contained("closing a stopped LlamaIndex turn"):
            speaker = await self._speaker(ctx)
            nothing = AgentOutput(response=ChatMessage(), current_agent_name=speaker.name)
            await speaker.finalize(ctx, nothing, await ctx.store.get("memory"))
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


@guarded
def _end_tool_call(call: ToolCall, tool: AsyncBaseTool, output: ToolOutput) -> None:
    if output.exception is not None:
        call.end(error=output.exception)
    elif output.is_error:
        call.fail(output.content)
    elif isinstance(tool, FunctionTool) and is_data(output.raw_output):
        call.end(output.raw_output)
    else:
        call.end(output.content)  # a query engine's raw output holds every node that it read
