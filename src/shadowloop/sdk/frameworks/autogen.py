"""AutoGen AgentChat: every way to run an agent, a team's too, goes through `on_messages_stream`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Response, Team
from autogen_agentchat.messages import BaseChatMessage, TextMessage
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import AssistantMessage, FunctionExecutionResult

from shadowloop.sdk.frameworks.attachment import Attachment, Options
from shadowloop.sdk.frameworks.autogen_model import RecordedClient
from shadowloop.sdk.frameworks.copies import copy_with
from shadowloop.sdk.frameworks.hooks import REFUSALS, inside, not_run
from shadowloop.sdk.tool_arguments import parse_arguments
from shadowloop.sdk.wrapping import begun


def attach(agent: object, options: Options) -> Any:
    if isinstance(agent, Team):
        raise TypeError(
            "attach does not take an AutoGen team: attach its members before you build it. To make "
            "one run of the team's work, also put @shadowloop.agent on the function that runs it."
        )
    if not isinstance(agent, AssistantAgent):
        raise TypeError(
            f"attach takes AutoGen's AssistantAgent or a subclass, not {type(agent).__name__}."
        )
    attachment = Attachment(options, agent.name)
    for handoff in agent._handoffs:
        attachment.assume(handoff, "handoff")
    attached: Any = copy_with(agent, _AttachedAgent, _attachment=attachment)
    attached._model_client = RecordedClient(agent._model_client, attachment, agent.name)
    return attached


class _AttachedAgent(AssistantAgent):
    _attachment: ClassVar[Attachment]

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[Any, None]:
        run = begun(self._attachment.begin_run)
        events = super().on_messages_stream(messages, cancellation_token)
        if run is None:
            async with aclosing(events):
                async for each in events:
                    yield each
            return

        # The response is held back until the run has ended, since `on_messages` reads no further.
        response = None
        try:
            while True:
                with run.position:
                    event = await anext(events, None)
                if event is None:
                    break
                if isinstance(event, Response):
                    response = event
                else:
                    yield event
        except BaseException as error:
            with inside(run):
                await events.aclose()
            run.end(error=error)
            if not run.overrides(error):
                raise
        run.end()
        if run.trip:
            yield await self._as_response(await run.answer_async(run.trip))
        elif response is not None:
            yield response

    @classmethod
    async def _execute_tool_call(
        cls, tool_call: FunctionCall, *args: Any, **kwargs: Any
    ) -> tuple[FunctionCall, FunctionExecutionResult]:
        """A refusal is a result, because the agent waits for ever for a call that raises."""
        arguments = parse_arguments(tool_call.arguments) or {}
        try:
            call = begun(cls._attachment.begin_tool_call, tool_call.name, arguments)
        except REFUSALS as refusal:
            return tool_call, FunctionExecutionResult(
                content=not_run(refusal), name=tool_call.name, call_id=tool_call.id, is_error=True
            )
        if call is None:
            return await super()._execute_tool_call(tool_call, *args, **kwargs)
        with inside(call):
            executed, result = await super()._execute_tool_call(tool_call, *args, **kwargs)
        if result.is_error:
            call.fail(result.content)
        else:
            call.end(result.content)
        return executed, result

    async def _as_response(self, fallback: Any) -> Response:
        if isinstance(fallback, Response):
            return fallback
        if isinstance(fallback, BaseChatMessage):
            return Response(chat_message=fallback)
        text = str(fallback)
        await self.model_context.add_message(AssistantMessage(content=text, source=self.name))
        return Response(chat_message=TextMessage(content=text, source=self.name))
