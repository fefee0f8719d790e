"""`Turn`, the argument of a candidate's entry, with converters to each framework's messages."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shadowloop.formats import apis, chat
from shadowloop.formats.chat import parse_messages
from shadowloop.formats.requests import SYSTEM_ROLES
from shadowloop.formats.responses import dump_input
from shadowloop.formats.values import json_text
from shadowloop.records.messages import Api, Image, Message, Prompt, Text, ToolResult


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One turn of a live conversation, which is the argument of a run-mode candidate's entry.

    The entry answers `message` as the live agent would. Each `as_` method returns `history`,
    without `message`, in the form that one framework takes.

    Example:
        def entry(turn: sl.Turn) -> str:
            return run_loop([*turn.history, {"role": "user", "content": turn.message}])
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    """The live conversation before this turn, as OpenAI chat messages, without `instructions`."""
    message: str = ""
    """The user's new message."""
    context: Any = None
    """What the live run gave to `annotate(context=...)`, after a round trip through JSON."""
    instructions: str | None = None
    """The live agent's opening system prompt."""
    scratch: Path | None = None
    """An empty folder that the entry may write to. It is deleted after the turn."""

    def as_responses_input(self) -> list[Any]:
        """Return the history as input for the Responses API or the OpenAI Agents SDK."""
        return dump_input(parse_messages(self.history))

    def as_gemini_contents(self) -> list[Any]:
        """Return the history for the `contents` of Gemini, or for the `history` of its chats."""
        return list(self._request("gemini")["contents"][:-1])

    def as_bedrock_messages(self) -> list[Any]:
        """Return the history for the `messages` of boto3's `converse`."""
        messages = self._request("bedrock")["messages"]
        messages[-1]["content"].pop()
        for block in (block for message in messages for block in message["content"]):
            if source := block.get("image", {}).get("source"):
                source["bytes"] = base64.b64decode(source["bytes"])
        return [message for message in messages if message["content"]]

    def as_pydantic_ai_messages(self) -> list[Any]:
        """Return the history for Pydantic AI's `message_history`."""
        return list(_to_pydantic_ai(self._messages()))

    def as_llama_index_messages(self) -> list[Any]:
        """Return the history for LlamaIndex's `chat_history`."""
        return list(_to_llama_index(self._messages()))

    def as_autogen_messages(self) -> list[Any]:
        """Return the history for the `initial_messages` of an AutoGen model context."""
        return list(_to_autogen(self._messages()))

    def _request(self, api: Api) -> dict[str, Any]:
        """Return a request for the history and one more text, since the user must speak last."""
        history = [
            replace(message, role="user") if message.role in SYSTEM_ROLES else message
            for message in self._messages()
        ]
        names = {call.name for message in history for call in message.requests}
        tools = json_text([{"name": name} for name in names])
        prompt = Prompt((*history, Message("user", (Text("?"),))), tools)
        return apis.dump_request(api, prompt, "").body

    def _messages(self) -> list[Message]:
        return [chat.parse_message(message) for message in self.history]


def _to_pydantic_ai(history: Sequence[Message]) -> Iterator[Any]:
    from pydantic_ai import messages as types

    for message, results in _with_named_results(history):
        if message.role == "assistant":
            content = [types.TextPart(message.text)] if message.text else []
            requests = [
                types.ToolCallPart(call.name, call.arguments, call.id or "")
                for call in message.requests
            ]
            yield types.ModelResponse([*content, *requests])
        elif results:
            yield types.ModelRequest(
                [
                    types.ToolReturnPart(tool, result.content, result.id or "")
                    for tool, result in results
                ]
            )
        elif message.role in SYSTEM_ROLES:
            yield types.ModelRequest([types.SystemPromptPart(message.text)])
        else:
            yield types.ModelRequest([types.UserPromptPart(_content(message, types.ImageUrl))])


def _to_llama_index(history: Sequence[Message]) -> Iterator[Any]:
    from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock, ToolCallBlock

    for message in history:
        for result in message.results:
            link = {"tool_call_id": result.id}
            yield ChatMessage(role="tool", content=result.content, additional_kwargs=link)
        if message.results:
            continue
        content = [
            TextBlock(text=part.content) if isinstance(part, Text) else ImageBlock(url=part.url)
            for part in message.parts
            if isinstance(part, (Text, Image))
        ]
        requests = [
            ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
            for call in message.requests
        ]
        yield ChatMessage(role=message.role, blocks=[*content, *requests])


def _to_autogen(history: Sequence[Message]) -> Iterator[Any]:
    from autogen_core import FunctionCall, models
    from autogen_core import Image as AutoGenImage

    for message, results in _with_named_results(history):
        source = message.name or message.role
        if message.requests:
            requests = [
                FunctionCall(call.id or "", call.arguments, call.name) for call in message.requests
            ]
            yield models.AssistantMessage(
                content=requests, thought=message.text or None, source=source
            )
        elif message.role == "assistant":
            yield models.AssistantMessage(content=message.text, source=source)
        elif results:
            answers = [
                models.FunctionExecutionResult(
                    content=result.content, name=tool, call_id=result.id or ""
                )
                for tool, result in results
            ]
            yield models.FunctionExecutionResultMessage(content=answers)
        elif message.role in SYSTEM_ROLES:
            yield models.SystemMessage(content=message.text)
        else:
            yield models.UserMessage(
                content=_content(message, AutoGenImage.from_uri), source=source
            )


def _with_named_results(
    history: Sequence[Message],
) -> Iterator[tuple[Message, list[tuple[str, ToolResult]]]]:
    """Yield each message with its tool results, each paired with its tool's name.

    A result holds only the id of its call, and a later call may use the same id.
    """
    tools: dict[str | None, str] = {}
    for message in history:
        tools.update({request.id: request.name for request in message.requests})
        yield message, [(tools.get(result.id, ""), result) for result in message.results]


def _content(message: Message, as_image: Any) -> Any:
    if not any(isinstance(part, Image) for part in message.parts):
        return message.text
    return [
        part.content if isinstance(part, Text) else as_image(part.url)
        for part in message.parts
        if isinstance(part, (Text, Image))
    ]
