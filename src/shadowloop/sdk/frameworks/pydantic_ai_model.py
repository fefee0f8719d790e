"""Record the requests of a Pydantic AI model."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.client_call import Body, ClientCall, begin_client_call, tool_request
from shadowloop.sdk.frameworks.hooks import inside
from shadowloop.sdk.wrapping import begun, wrap


class RecordedModel(WrapperModel):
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
        asked = messages, model_settings, model_request_parameters
        call = begun(self._begin, *asked)
        opener = self.wrapped.request_stream(*asked, run_context)
        if call is None:
            async with opener as stream:
                yield stream
            return
        try:
            async with AsyncExitStack() as opened:
                # Only the opening is inside the call: tools can start while the stream is open.
                with inside(call):
                    stream = await opened.enter_async_context(opener)
                yield stream
        except BaseException as error:
            call.end(error=error)
            raise
        response = guarded(stream.get)()
        was_left = response is None or response.state in ("incomplete", "interrupted")
        call.end(response, GeneratorExit() if was_left else None)

    def _begin(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ClientCall | None:
        for tool in parameters.output_tools:
            self._attachment.assume(tool.name, "read")  # it is the answer, and changes nothing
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
                "messages": [each for message in history for each in _as_messages(message)],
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
    used = response.usage
    usage = {
        "prompt_tokens": used.input_tokens,
        "completion_tokens": used.output_tokens,
        "cache_read_input_tokens": used.cache_read_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
    }
    return {
        "message": _as_decision(response),
        "finish_reason": response.finish_reason,
        "model": response.model_name,
        "id": response.provider_response_id,
        "usage": usage if used.input_tokens else None,  # it says 0 for unknown
    }
