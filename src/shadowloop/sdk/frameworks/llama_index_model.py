"""Record the calls that an agent makes of a LlamaIndex LLM."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import LLM, ChatMessage, ChatResponse

from shadowloop.records.formats.values import fields, json_text
from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.client_call import Body, ClientCall, begin_client_call, tool_request
from shadowloop.sdk.frameworks.copies import copy_with
from shadowloop.sdk.wrapping import wrap


def recorded_llm(llm: LLM, attachment: Attachment, node: str | None) -> LLM:
    return cast(LLM, copy_with(llm, _RecordedLLM, _attachment=attachment, _node=node))


class _RecordedLLM:
    """The methods that take tools prepare their arguments, and then call these.

    It is no subclass of `LLM`, since LlamaIndex would give each override a span of its own.
    """

    _attachment: ClassVar[Attachment]
    _node: ClassVar[str | None]

    async def achat(self, *args: Any, **kwargs: Any) -> Any:
        plain: Any = super()
        return await wrap(plain.achat, self._begin_chat)(*args, **kwargs)

    async def astream_chat(self, *args: Any, **kwargs: Any) -> Any:
        plain: Any = super()
        return await wrap(plain.astream_chat, self._begin_chat)(*args, **kwargs)

    async def astructured_predict(self, *args: Any, **kwargs: Any) -> Any:
        """Some LLMs send this request without `achat`."""
        plain: Any = super()
        return await wrap(plain.astructured_predict, self._begin_prediction)(*args, **kwargs)

    def _begin_chat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ClientCall | None:
        messages = list(args[0] if args else kwargs["messages"])
        return self._begin_call(
            lambda: {**kwargs, "messages": list(map(_as_message, messages))}, _as_response
        )

    def _begin_prediction(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> ClientCall | None:
        output_class = args[0] if args else kwargs["output_cls"]
        self._attachment.assume(output_class.__name__, "read")  # where it is offered as a tool
        return self._begin_call(dict, lambda answer: {"content": json_text(answer)})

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
    """LlamaIndex has no one place for usage."""
    usage = fields(response.raw).get("usage") or response.additional_kwargs
    return {"message": _as_message(response.message), "usage": usage}
