"""Records AutoGen agents and their model clients."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Response, Team
from autogen_agentchat.messages import BaseChatMessage, TextMessage
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import (
    AssistantMessage,
    CreateResult,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
)

from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import (
    REFUSALS,
    Attachment,
    activate,
    copy_with,
    refusal_message,
)
from shadowloop.integrations.clients import Body, ClientCall, begin_client_call, tool_request
from shadowloop.sdk.decorators import try_begin, wrap
from shadowloop.sdk.tracing.tools import parse_arguments


def attach(agent: object, options: AttachOptions) -> Any:
    """Return a recorded copy of an `AssistantAgent`."""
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
        attachment.set_default_effect(handoff, "handoff")
    attached: Any = copy_with(agent, _AttachedAssistant, _attachment=attachment)
    attached._model_client = _RecordedModelClient(agent._model_client, attachment, agent.name)
    return attached


class _AttachedAssistant(AssistantAgent):
    _attachment: ClassVar[Attachment]

    async def on_messages_stream(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> AsyncGenerator[Any, None]:
        run = try_begin(self._attachment.begin_run)
        events = super().on_messages_stream(messages, cancellation_token)
        if run is None:
            async with aclosing(events):
                async for item in events:
                    yield item
            return

        # The response is held back until the run has ended, since `on_messages` reads no further.
        response = None
        try:
            while True:
                with run.active:
                    event = await anext(events, None)
                if event is None:
                    break
                if isinstance(event, Response):
                    response = event
                else:
                    yield event
        except BaseException as error:
            with activate(run):
                await events.aclose()
            run.end(error=error)
            if not run.trip_replaces(error):
                raise
        run.end()
        if run.trip:
            yield await self._as_response(await run.resolve_trip_async(run.trip))
        elif response is not None:
            yield response

    @classmethod
    async def _execute_tool_call(
        cls, tool_call: FunctionCall, *args: Any, **kwargs: Any
    ) -> tuple[FunctionCall, FunctionExecutionResult]:
        """Record a tool call. A refusal becomes a result, since the agent hangs if this raises."""
        arguments = parse_arguments(tool_call.arguments) or {}
        try:
            call = try_begin(cls._attachment.begin_tool_call, tool_call.name, arguments)
        except REFUSALS as refusal:
            return tool_call, FunctionExecutionResult(
                content=refusal_message(refusal),
                name=tool_call.name,
                call_id=tool_call.id,
                is_error=True,
            )
        if call is None:
            return await super()._execute_tool_call(tool_call, *args, **kwargs)
        with activate(call):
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


class _RecordedModelClient:
    """Records a model client. It wraps the client, since a copy would split its usage totals."""

    def __init__(self, client: object, attachment: Attachment, node: str) -> None:
        self._client: Any = client._client if isinstance(client, _RecordedModelClient) else client
        self._attachment = attachment
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name == "_client":  # It is not set yet while a copy is being made.
            raise AttributeError(name)
        return getattr(self._client, name)

    def create(self, *args: Any, **kwargs: Any) -> Any:
        return wrap(self._client.create, self._begin)(*args, **kwargs)

    def create_stream(self, *args: Any, **kwargs: Any) -> Any:
        return wrap(self._client.create_stream, self._begin)(*args, **kwargs)

    def _begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ClientCall | None:
        history = list(args[0] if args else kwargs["messages"])

        def as_request() -> Body:
            return {
                "messages": [
                    converted for message in history for converted in _as_messages(message)
                ],
                "tools": [getattr(tool, "schema", tool) for tool in kwargs.get("tools", ())],
            }

        return begin_client_call(self._attachment, as_request, _as_response, self._node)


def _as_messages(message: LLMMessage) -> Iterator[Body]:
    if isinstance(message, AssistantMessage):
        yield _as_decision(message)
    elif isinstance(message, FunctionExecutionResultMessage):
        for result in message.content:
            yield {
                "role": "tool",
                "tool_call_id": result.call_id,
                "content": result.content,
                "is_error": result.is_error,
            }
    else:
        role = "system" if isinstance(message, SystemMessage) else "user"
        yield {"role": role, "content": message.content}


def _as_decision(decision: AssistantMessage | CreateResult) -> Body:
    if isinstance(decision.content, str):
        return {"role": "assistant", "content": decision.content}
    requests = [tool_request(call.id, call.name, call.arguments) for call in decision.content]
    return {"role": "assistant", "content": decision.thought, "tool_calls": requests}


def _as_response(result: CreateResult | str) -> Body:
    if isinstance(result, str):  # It is a chunk of a stream that ended early.
        return {}
    usage = {**vars(result.usage), "cost": 0 if result.cached else None}
    return {
        "message": _as_decision(result),
        "finish_reason": result.finish_reason,
        # AutoGen reports unknown usage as 0.
        "usage": usage if result.usage.prompt_tokens else None,
    }
