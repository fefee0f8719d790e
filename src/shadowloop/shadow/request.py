"""A recorded step to the request that asks a candidate the same question, or the reason why not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from shadowloop.records.attributes import UNDEFINED_TOOL
from shadowloop.records.candidates import AS_RECORDED, Candidate
from shadowloop.records.formats import chat
from shadowloop.records.formats.values import parse_json
from shadowloop.records.messages import Image, Message, Opaque, Prompt, Text
from shadowloop.records.outcomes import NO_PROMPT, NO_REPLY
from shadowloop.records.runs import Run, Step
from shadowloop.shadow.fitted_history import fitted
from shadowloop.shadow.responses_request import as_responses_request

KEPT_ELSEWHERE = "the provider keeps the history, and its start is not in the store"
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Unaskable:
    reason: str


def build_request(run: Run, step: Step, candidate: Candidate) -> dict[str, Any] | Unaskable:
    """The body is built from allowed fields alone, and asks the provider not to keep it."""
    prompt = step.prompt
    if step.error is not None:
        return Unaskable("the reference's own model call did not finish")
    if prompt is None:
        return Unaskable(NO_PROMPT)
    tools = chat.read_tools(parse_json(prompt.tools))
    if reason := next(_gaps(run, step, prompt, tools), None):
        return Unaskable(reason)

    model = step.model if candidate.model == AS_RECORDED else candidate.model
    if model is None:
        return Unaskable("the step's model was not recorded, so the control has none to ask")
    return request_body(prompt, model, candidate)


def request_body(prompt: Prompt, model: str, candidate: Candidate) -> dict[str, Any]:
    tools = chat.read_tools(parse_json(prompt.tools))
    messages = list(fitted(openai_messages(prompt.messages), model, candidate.base_url))
    if candidate.system_prompt is not None:
        while messages and messages[0]["role"] in SYSTEM_ROLES:
            del messages[0]
        messages.insert(0, {"role": "system", "content": candidate.system_prompt})

    dropped = set(candidate.drop_parameters) - {"model", "messages", "input", "tools"}
    recorded = {name: value for name, value in prompt.parameters.items() if name not in dropped}
    if not tools:
        recorded.pop("tool_choice", None)
        recorded.pop("parallel_tool_calls", None)
    if candidate.parameters.keys() & {"max_tokens", "max_completion_tokens", "max_output_tokens"}:
        recorded.pop("max_tokens", None)
        recorded.pop("max_completion_tokens", None)
    if "max_tokens" in recorded and urlsplit(candidate.base_url).hostname == "api.openai.com":
        recorded["max_completion_tokens"] = recorded.pop("max_tokens")  # its newer models insist

    question: dict[str, Any] = {"model": model, "messages": messages}
    if tools:
        functions = [_without_type(tool) for tool in tools]
        question["tools"] = [{"type": "function", "function": each} for each in functions]
    body = {"store": False, **recorded, **question}
    if candidate.api == "responses":
        body = as_responses_request(body)
    body |= candidate.parameters
    return {name: value for name, value in body.items() if name not in dropped}


def _gaps(run: Run, step: Step, prompt: Prompt, tools: Sequence[dict[str, Any]]) -> Iterator[str]:
    if prompt.gap:
        yield prompt.gap
    if step.link and step.link.continues:
        yield KEPT_ELSEWHERE
    if step.decision is None:
        yield NO_REPLY
    if not prompt.messages:
        yield "the step had no messages before it"
    only_named = any(tool["type"] == UNDEFINED_TOOL for tool in tools)
    if only_named or (not tools and _has_undefined_tools(run)):
        yield "the tool definitions were not recorded"
    for tool in tools:
        if tool["type"] != "function":
            yield f"the request offered a hosted tool ({tool['type']}), which could act for real"
    asked: set[str | None] = set()
    for message in prompt.messages:
        for part in message.parts:
            if isinstance(part, Opaque):
                yield f"the context holds a part that cannot be sent again ({part.type})"
        if message.role == "assistant" and message.results:
            yield "the context holds a call of a hosted tool"
        asked.update(request.id for request in message.requests)
        if any(result.id not in asked for result in message.results):
            yield "the context holds a tool result without its call, so it is not the whole history"


def _has_undefined_tools(run: Run) -> bool:
    """If one step chose a tool that was not on record, the steps that replied had it too."""
    return any(
        step.decision and step.decision.requests and step.prompt and not step.prompt.tools
        for step in run.steps
    )


def _without_type(tool: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key != "type"}


def openai_messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Tool results become messages of their own, and calls recorded without an id are given one."""
    made_up: list[str] = []
    for position, message in enumerate(messages):
        name = {"name": message.name} if message.name else {}
        for result in message.results:
            call_id = result.id or (made_up.pop(0) if made_up else "")
            yield {"role": "tool", "tool_call_id": call_id, "content": result.content, **name}

        calls = []
        for index, request in enumerate(message.requests):
            if request.id is None:
                made_up.append(f"call_{position}_{index}")
            function = {"name": request.name, "arguments": request.arguments}
            calls.append(
                {"id": request.id or made_up[-1], "type": "function", "function": function}
            )
        content = _content(message)
        role = "user" if message.role == "tool" else message.role
        if calls:
            yield {"role": role, "content": content, "tool_calls": calls, **name}
        elif content is not None or not message.results:
            yield {"role": role, "content": content or "", **name}


def _content(message: Message) -> str | list[dict[str, Any]] | None:
    parts = [part for part in message.parts if isinstance(part, (Text, Image))]
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].content
    return [_content_part(part) for part in parts] or None


def _content_part(part: Text | Image) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.content}
    detail = {"detail": part.detail} if part.detail else {}
    return {"type": "image_url", "image_url": {"url": part.url, **detail}}
