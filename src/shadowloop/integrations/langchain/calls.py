"""The model calls and tool calls inside an attached LangChain runnable.

A callback is given neither the model nor the request that it sends, and cannot run a tool's body
inside our span. So the two base classes are patched, to no effect outside an attached run.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, ToolMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from shadowloop.formats import chat
from shadowloop.formats.values import fields, items
from shadowloop.integrations.attachment import (
    AttachedRun,
    CallOutcome,
    FrameworkCall,
    record_annotations,
    recorded_by,
    tool_recorded_by,
)
from shadowloop.integrations.langchain.formats import read_reply, read_request
from shadowloop.integrations.langchain.tools import chosen_arguments, is_transfer, mcp_annotations
from shadowloop.records import attributes
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import Patch
from shadowloop.sdk.tool_guards import CallBlocked
from shadowloop.sdk.tracing.requests import ModelRequest, RequestMemo
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tools import ToolError


class LangChainRun(AttachedRun):
    """One call of an attached runnable or graph."""

    @classmethod
    def _key(cls) -> str:
        return "shadowloop.langchain"  # The subclasses share this key.

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        return result, _unless_handoff(error)


@never_raises
def thread_id(config: Any, bound_config: object) -> object:
    """Return the thread id from the call's config, `with_config` or the caller, in that order."""
    for source in (config, bound_config, ensure_config()):
        given = fields(source)
        found = fields(given.get("configurable")).get("thread_id", given.get("thread_id"))
        if found is not None:
            return found
    return None


class _FirstChunkTimer(BaseCallbackHandler):
    """Records the time to a stream's first chunk, even if `invoke` reads the stream itself."""

    run_inline = True

    def __init__(self, call: BaseSpan) -> None:
        self._span = call.span
        self._started: float | None = time.monotonic()

    def on_llm_new_token(self, *_: Any, **__: Any) -> None:
        if self._started is not None:
            waited_s, self._started = time.monotonic() - self._started, None
            self._span.set_attributes(
                {attributes.TIME_TO_FIRST_CHUNK: waited_s, attributes.REQUEST_STREAM: True}
            )


class _Generation(FrameworkCall):
    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        generations = result.generations if result else ()
        return (generations[0].message if generations else None), error


class _ChatModelStream(FrameworkCall):
    def __init__(self, call: BaseSpan) -> None:
        super().__init__(call)
        self._first_chunk = _FirstChunkTimer(call)
        self._chunks: list[Any] = []

    def add_item(self, item: object) -> None:
        self._first_chunk.on_llm_new_token()
        self._chunks.append(item)

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        message = self._chunks[0] if self._chunks else None
        if isinstance(message, AIMessageChunk):
            message = add_ai_message_chunks(*self._chunks)
        return message, error


class _ToolRun(FrameworkCall):
    def is_stream(self, result: object) -> bool:
        return False

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        # A tool that returns a Command puts its answer in the state's messages.
        update = fields(getattr(result, "update", None))
        messages = [item for item in items(update.get("messages")) if isinstance(item, ToolMessage)]
        message = messages[-1] if messages else result
        if not isinstance(message, ToolMessage):
            return result, _unless_handoff(error)
        text = chat.parse_message({"role": "tool", "content": message.content}).results[0].content
        return text, ToolError(text) if message.status == "error" else None


def _unless_handoff(error: BaseException | None) -> BaseException | None:
    """Drop a `ParentCommand`. It looks like a pause, but only moves on to the parent graph."""
    return None if type(error).__name__ == "ParentCommand" else error


def _begin_generation(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
    run = LangChainRun.current()
    if run is None:
        return None
    options = dict(kwargs)
    messages = args[1] if args[1:] else options.pop("messages")
    manager = options.pop("run_manager", None)
    call = _begin_model_call(run, args[0], messages, options, manager.metadata if manager else {})
    if call and manager:
        manager.handlers = [*manager.handlers, _FirstChunkTimer(call)]
    return call and _Generation(call)


def _begin_stream(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
    run = LangChainRun.current()
    if run is None:
        return None
    options = bind_arguments(("input", "config"), args[1:], kwargs)
    prompt, config = options.pop("input"), ensure_config(options.pop("config", None))
    call = _begin_model_call(run, args[0], prompt, options, config["metadata"])
    return call and _ChatModelStream(call)


def _begin_model_call(
    run: LangChainRun,
    model: BaseChatModel,
    prompt: Any,
    options: Mapping[str, Any],
    metadata: Mapping[str, Any],
) -> BaseSpan | None:
    request, provider = _describe(model, prompt, options) or (None, None)
    return run.begin_model_call(request, provider, read_reply, metadata.get("langgraph_node"))


@never_raises
def _describe(
    model: BaseChatModel, prompt: Any, options: Mapping[str, Any]
) -> tuple[ModelRequest, str | None]:
    scope = current_scope()
    messages = model._convert_input(prompt).to_messages()
    request = read_request(model, messages, options, scope.run.memo if scope else RequestMemo())
    # Whether it streams is decided later, and recorded with the first chunk.
    return request._replace(streamed=False), model._get_ls_params().get("ls_provider")


def _begin_tool_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
    run = LangChainRun.current()
    if run is None:
        return None
    tool = args[0]
    given = args[1] if args[1:] else kwargs["tool_input"]
    record_annotations(tool.name, mcp_annotations(tool))
    if is_transfer(tool):
        run.attachment.set_default_effect(tool.name, "handoff")
    call = run.attachment.begin_tool_call(
        tool.name, never_raises(chosen_arguments)(tool, given) or {}
    )
    return call and _ToolRun(call)


def _as_message(blocked: CallBlocked, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    call_id = kwargs.get("tool_call_id")
    if call_id is None:  # The application called the tool itself.
        raise blocked
    return ToolMessage(str(blocked), tool_call_id=call_id, name=args[0].name, status="error")


PATCHES = (
    Patch(BaseChatModel, "_generate_with_cache", recorded_by(_begin_generation)),
    Patch(BaseChatModel, "_agenerate_with_cache", recorded_by(_begin_generation)),
    Patch(BaseChatModel, "stream", recorded_by(_begin_stream)),
    Patch(BaseChatModel, "astream", recorded_by(_begin_stream)),
    Patch(BaseTool, "run", tool_recorded_by(_begin_tool_call, _as_message)),
    Patch(BaseTool, "arun", tool_recorded_by(_begin_tool_call, _as_message)),
)
