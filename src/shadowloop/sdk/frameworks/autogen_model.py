"""Record the calls that an agent makes of an AutoGen model client."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autogen_core.models import (
    AssistantMessage,
    CreateResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    SystemMessage,
)

from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.client_call import Body, ClientCall, begin_client_call, tool_request
from shadowloop.sdk.wrapping import wrap


class RecordedClient:
    """Stands before the user's client rather than copy it, so that its usage totals stay true."""

    def __init__(self, client: object, attachment: Attachment, node: str) -> None:
        self._client: Any = client._client if isinstance(client, RecordedClient) else client
        self._attachment = attachment
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name == "_client":  # not set yet, while a copy is being made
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
                "messages": [each for message in history for each in _as_messages(message)],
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


def _as_decision(said: AssistantMessage | CreateResult) -> Body:
    if isinstance(said.content, str):
        return {"role": "assistant", "content": said.content}
    requests = [tool_request(call.id, call.name, call.arguments) for call in said.content]
    return {"role": "assistant", "content": said.thought, "tool_calls": requests}


def _as_response(result: CreateResult | str) -> Body:
    if isinstance(result, str):  # a piece of a stream that ended early
        return {}
    return {
        "message": _as_decision(result),
        "finish_reason": result.finish_reason,
        "usage": result.usage if result.usage.prompt_tokens else None,  # it says 0 for unknown
    }
