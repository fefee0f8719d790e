"""Chats as an API or an SDK holds them: a request, with or without its response, or a bare list."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import orjson

from shadowloop.formats import anthropic, apis, chat, langchain, vercel
from shadowloop.formats.requests import SYSTEM_ROLES
from shadowloop.formats.streaming import StreamedReply
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Api, Message, Reply, Text
from shadowloop.server.facts.chats import NO_SYSTEM_PROMPT, Chat, ChatEntry, with_fields_of
from shadowloop.server.facts.transcripts import Transcript
from shadowloop.server.ingest.files import messages
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.otlp_json import signal_of

_Object = Mapping[str, Any]

_MAX_OPEN_CHATS = 1_000

# Where batch files, proxies and Bedrock's invocation logs keep the two halves of a call.
_REQUEST_KEYS = (
    "request",
    "request_body",
    "body",
    "params",
    "input",
    "inputBodyJson",
    "modelInput",
)
_RESPONSE_KEYS = ("response", "response_body", "modelOutput", "completion")
_BODY_KEYS = ("body", "body_raw", "outputBodyJson")
_RESPONSE_FIELDS = ("choices", "candidates", "output")
_LIST_KEYS = ("messages", "contents", "input", "history", "prompt")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_SYSTEM_NAME = re.compile(
    r"(?i)(sys|system|developer)[ _-]?(prompt|message|msg|instruction|text)s?|system|preamble"
)

_RUN_KEYS = frozenset(Transcript.model_fields) - {"messages", "model", "tools"}
_VERCEL_PARAMETERS = {
    "maxOutputTokens": "max_tokens",
    "maxTokens": "max_tokens",
    "topP": "top_p",
    "topK": "top_k",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
    "stopSequences": "stop",
    "toolChoice": "tool_choice",
}
_TRANSCRIPT_KEYS = frozenset(Transcript.model_fields)
_PLAIN_MESSAGE_KEYS = frozenset({"role", "content", "name", "usage", "timestamp", "finish_reason"})
_PLAIN_MESSAGE_KEYS |= {"tool_call_id", "is_error", "refusal", "function_call", "tool_calls"}


def is_chat(value: object) -> bool:
    """Return whether a value is a chat, or one message of a chat."""
    return _request_in(value) is not None or messages.is_message(value)


def read(values: Iterator[Located]) -> Iterator[Located]:
    """Yield the chats in a file's values. Plain transcripts and OTLP JSON pass unchanged."""
    calls = _CallLog()
    for are_messages, group in groupby(values, lambda one: _is_lone_message(one.value)):
        if are_messages:
            lines = list(group)
            group = iter([Located(lines[0].location, [line.value for line in lines])])
        for located in group:
            document = located.value
            request = None if _is_plain(document) or signal_of(document) else _request_in(document)
            if request is None:
                yield from () if _is_logged_embedding(located) else (located,)
                continue
            with located.naming_errors():
                found, is_answered = _read_chat(document, request)
            # A transcript is one run whatever else the file holds.
            if is_answered and request is not document and not found.case:
                yield from calls.add(Located(located.location, found))
            else:
                yield Located(located.location, found)
    yield from calls.open.values()


class _CallLog:
    """Joins the logged calls of one conversation, each of which repeats those before it."""

    def __init__(self) -> None:
        self.open: dict[str, Located] = {}
        """The chats that a later call may continue, by a digest of their messages."""

    def add(self, call: Located) -> Iterator[Located]:
        """Take a call, and yield the chats that can no longer be continued."""
        later: Chat = call.value
        steps = [index for index, entry in enumerate(later.entries) if entry.is_step]
        if steps[1:] and (found := self.open.pop(_digest(later, steps[-2] + 1), None)):
            earlier: Chat = found.value
            later.key = earlier.key
            for index in steps[:-1]:
                later.entries[index] = earlier.entries[index]
        digest = _digest(later, len(later.entries))
        if digest in self.open:
            yield self.open.pop(digest)
        self.open[digest] = call
        if len(self.open) > _MAX_OPEN_CHATS:
            yield self.open.pop(next(iter(self.open)))


def _digest(found: Chat, length: int) -> str:
    """Return a digest of a request's settings and first messages, in whatever spelling."""
    said = [(_gist(entry.message), entry.message.results) for entry in found.entries[:length]]
    return derive_id(repr((found.agent, found.system, found.tools, found.parameters, said)))


def _is_logged_embedding(located: Located) -> bool:
    """Return whether a record of Bedrock's log, which is no chat, is an embedding.

    The log has every call of an account. An embedding outside a run makes none, as with spans.
    """
    record = fields(located.value)
    if record.get("schemaType") != "ModelInvocationLog":
        return False
    reply = fields(_response_in(record))
    if "embed" in str(record.get("modelId")) or "embedding" in reply or "embeddings" in reply:
        return True
    raise InputError(
        f"{located.location}: this call in Bedrock's log has no messages, as when its body is "
        "kept apart in S3 or is one text; put the messages in, or take the line out"
    )


def _is_lone_message(value: object) -> bool:
    return messages.is_message(value) and _request_in(value) is None


def _is_plain(document: object) -> bool:
    """Return whether a value is a transcript with nothing in it but what `Transcript` reads."""
    if not isinstance(document, dict) or not document.keys() <= _TRANSCRIPT_KEYS:
        return False
    if "model" in document and _RUN_KEYS.isdisjoint(document):
        return False  # This is a request, whose API is known.
    listed = document.get("messages")
    return (
        isinstance(listed, list)
        and all("function" in tool for tool in _tools(document)[:1])
        and not isinstance(document.get("tools"), (dict, str))
        and all(map(_is_plain_message, listed))
    )


def _is_plain_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.keys() <= _PLAIN_MESSAGE_KEYS
        and messages.tidied(message) == message
        and not isinstance(message.get("content"), list)
        and not any("custom" in fields(call) for call in items(message.get("tool_calls")))
    )


def _request_in(value: object, depth: int = 2) -> Any:
    """Return the request or the list of messages that a value is or holds, or None."""
    if not isinstance(value, dict):
        return value if messages.is_message_list(value) else None
    if any(key.strip().lower() == "messages" for key in value):
        return value
    if any(messages.is_message_list(value.get(key)) for key in _LIST_KEYS):
        return value
    is_question = any(isinstance(value.get(key), (str, list)) for key in ("input", "contents"))
    if is_question and ("model" in value or any(key in value for key in _SYSTEM_KEYS)):
        return value
    inner = (_request_in(parse_json(value.get(key)), depth - 1) for key in _REQUEST_KEYS if depth)
    return next(filter(None, inner), None)


def _read_chat(document: object, request: Any) -> tuple[Chat, bool]:
    """Return the chat in a document, and whether the document has a response."""
    outer = fields(document)
    body = {"history": request} if isinstance(request, list) else dict(request)
    for key in list(body):
        if key.strip().lower() in _TRANSCRIPT_KEYS:
            body[key.strip().lower()] = body.pop(key)
    if request is not document:  # A log may keep these beside the request.
        body = {key: outer[key] for key in outer if key == "tools" or _is_system(key)} | body
    described = {**outer, **body} if request is not document else body
    run = Transcript.model_validate(
        {key: described.get(key) for key in _RUN_KEYS} | {"messages": []}
    )
    body = {key: body[key] for key in body if key not in (*_RUN_KEYS, *_RESPONSE_KEYS)}

    response = _response_in(outer)
    api: Api | None = "anthropic" if _is_anthropic(body, response) else None
    found = with_fields_of(run, _read_request(body, api, is_wrapped=request is not document))
    found.key = orjson.dumps(document, option=orjson.OPT_SORT_KEYS)
    found.model = found.model or text(outer.get("model") or outer.get("modelId"))
    if request is document and ("model" not in body or not _RUN_KEYS.isdisjoint(outer)):
        # What else such a document has describes the run, and was not sent to a model.
        extras = found.extras.items()
        found.extras = {key: value for key, value in extras if value is not None or key not in body}
    replies = _replies(response, found)
    found.entries += replies
    steps = [entry for entry in found.entries if entry.is_step]
    if len(steps) == 1:  # The usage of several steps cannot be shared out among them.
        steps[0].usage = steps[0].usage or apis.usage_in(outer)
    for reply in replies:
        reply.model = reply.model or found.model
    messages.check_calls_are_read(found.entries)
    return found, bool(replies)


def _read_request(body: dict[str, Any], api: Api | None, *, is_wrapped: bool = False) -> Chat:
    list_key = next(key for key in _LIST_KEYS if key in body)
    raw = body.pop(list_key)
    if list_key == "messages":  # A table keeps lists as JSON text.
        raw = parse_json(raw)
    if isinstance(body.get("tools"), str) and (tools := parse_json(body["tools"])) is not None:
        body["tools"] = tools
    if items(body.get("functions")) and not body.get("tools"):
        body["tools"] = body.pop("functions")
    if list_key == "messages" and not isinstance(raw, list):
        raise InputError('"messages" must be a list')
    for key in [key for key in body if _is_system(key) and isinstance(body[key], str)]:
        given = body.pop(key)
        body["system"] = body.get("system") or given
    for key in (*_RESPONSE_FIELDS, "usage"):
        body.pop(key, None)

    shape = messages.shape_of(items(raw))
    is_vercel = isinstance(body.get("tools"), dict) or not body.keys().isdisjoint(
        _VERCEL_PARAMETERS
    )
    if shape == "chat" and list_key in ("contents", "input"):
        shape = "gemini" if list_key == "contents" else "responses"
    elif shape == "chat" and is_vercel and not any("tool_calls" in fields(one) for one in raw):
        shape = "vercel"

    if shape == "gemini":
        messages.check_roles(items(raw), also=("model", "function"))
        system = {"systemInstruction": body.pop("system")} if "system" in body else {}
        parsed = apis.parse_request({**system, **body, "contents": raw}, "gemini")
        body |= system
        api, entries = parsed.api, list(map(ChatEntry, parsed.messages))
    elif shape == "responses":
        messages.check_roles(items(raw))
        given = [messages.as_function_item(fields(item)) for item in items(raw)] or raw
        system = {"instructions": body["system"]} if "system" in body else {}
        parsed = apis.parse_request({**system, **body, "input": given}, "responses")
        api, entries = parsed.api, list(map(ChatEntry, parsed.messages))
    else:
        if "instructions" in body:
            body.setdefault("system", body.pop("instructions"))
        if shape in ("chat", "bedrock"):
            raw = list(map(messages.tidied, raw))
            request = {**body, "messages": raw}
            parsed = apis.parse_request(request, "bedrock" if shape == "bedrock" else api)
            api = parsed.api
            entries = messages.chat_entries(parsed.raw_messages, parsed.messages)
        else:
            parsed = apis.parse_request(_from_vercel(body) if shape == "vercel" else body, "chat")
            api, entries = None, list(messages.sdk_entries(items(raw), shape))

    # Only OpenAI's chat API is sure to have its system prompt among its messages. A whole request
    # shows whether it had one. A bare history does not, nor does what a browser sends.
    is_whole = api == "chat" or not body.keys().isdisjoint(_SYSTEM_KEYS)
    if shape != "vercel" or not any("parts" in fields(message) for message in items(raw)):
        is_whole |= is_wrapped and list_key != "history"
        is_whole |= any((parsed.model, parsed.system, parsed.tools, parsed.parameters))
    gap = None
    if parsed.unrecorded:
        gap = f"the request used {', '.join(parsed.unrecorded)}, which is never recorded"
    elif not is_whole and not any(entry.message.role in SYSTEM_ROLES for entry in entries[:1]):
        gap = NO_SYSTEM_PROMPT
    return Chat(
        entries=entries,
        model=parsed.model,
        system=tuple(part for part in parsed.system if part != Text("")),
        tools=chat.parse_tools(parsed.tools),
        parameters=parsed.parameters,
        extras=parsed.extras,
        api=api,
        gap=gap,
    )


def _is_system(key: str) -> bool:
    return _SYSTEM_NAME.fullmatch(key.strip()) is not None


def _from_vercel(body: _Object) -> dict[str, Any]:
    """Return the settings of a call such as `generateText` under the chat API's names."""
    request = {_VERCEL_PARAMETERS.get(key, key): value for key, value in body.items()}
    tools = [{"name": name, **fields(tool)} for name, tool in fields(body.get("tools")).items()]
    request["tools"] = [
        tool if "function" in tool else vercel.parse_tool(tool)
        for tool in map(fields, tools or items(body.get("tools")))
    ]
    if choice := fields(body.get("toolChoice")):
        named = {"type": "function", "function": {"name": choice.get("toolName")}}
        request["tool_choice"] = named if choice.get("type") == "tool" else choice.get("type")
    request["model"] = fields(body.get("model")).get("modelId") or body.get("model")
    return request


def _response_in(document: _Object) -> object:
    """Return the response that a document holds or is merged with, or None."""
    response = next((document[key] for key in _RESPONSE_KEYS if document.get(key)), None)
    if response is None:
        output = document.get("output")
        is_of_an_api = "message" in fields(output) or _is_one_reply(items(output))
        if output and not is_of_an_api:
            response = output
        elif any(
            isinstance(document.get(key), (dict, list)) and document[key]
            for key in _RESPONSE_FIELDS
        ):
            return {key: document[key] for key in document if key not in _LIST_KEYS}
        else:
            return None
    body = next(filter(None, map(fields(response).get, _BODY_KEYS)), response)
    return parsed if isinstance(parsed := parse_json(body), (dict, list)) else body


def _is_anthropic(request: _Object, response: object) -> bool:
    """Return whether a call that looks like a chat request is Anthropic's all the same."""
    listed = [fields(message) for message in items(request.get("messages"))]
    if "modelId" in request or any(one.get("role") not in ("user", "assistant") for one in listed):
        return False
    if any("tool_calls" in one or "function" in one for one in (*listed, *_tools(request))):
        return False
    is_streamed = isinstance(response, str) and "message_start" in response[:100]
    has_system = isinstance(request.get("system"), str) and "max_tokens" in request
    return anthropic.is_response(response) or is_streamed or has_system


def _tools(request: _Object) -> list[_Object]:
    return [fields(tool) for tool in items(request.get("tools"))]


def _replies(response: object, found: Chat) -> list[ChatEntry]:
    """Return the messages that a response adds to its request."""
    if response is None or fields(response).get("error"):
        return []
    last = found.entries[-1] if found.entries and found.entries[-1].is_step else None
    listed = fields(response).get("messages", response)
    if messages.is_message_list(listed) and not _is_one_reply(listed):
        return _continuation(found.entries, _read_request({"messages": listed}, None).entries)
    reply = _parse_reply(response)
    if reply.message is None:
        if last or reply.finish_reason or reply.usage or not isinstance(response, dict):
            return []
        raise InputError("the response is in the form of no known API")
    if last is None:
        return [ChatEntry(reply.message, None, reply.model, reply.usage, reply.finish_reason)]
    if _gist(reply.message) == _gist(last.message):  # The messages already end with the reply.
        last.model, last.usage = reply.model or last.model, reply.usage or last.usage
    elif reply.usage or reply.id:  # The request began the reply for the model.
        last.origin = "application"
        return _replies(response, found)
    return []


def _is_one_reply(listed: Sequence[object]) -> bool:
    """Return whether a list is the output items of one call to the Responses API."""
    has_others = any(fields(one).get("role") not in (None, "assistant") for one in listed)
    has_results = any(str(fields(one).get("type")).endswith("_output") for one in listed)
    return messages.shape_of(listed) == "responses" and not has_others and not has_results


def _continuation(asked: Sequence[ChatEntry], answered: list[ChatEntry]) -> list[ChatEntry]:
    """Return the messages of a response without those that its request already ends with.

    A graph returns its whole state, and a log may have added the reply to the request's list.
    """
    before, after = ([_gist(entry.message) for entry in side] for side in (asked, answered))
    sizes = range(min(len(before), len(after)), 0, -1)
    repeated = (
        size for size in sizes if before[-size] == after[0] and before[-size:] == after[:size]
    )
    return answered[next(repeated, 0) :]


def _gist(message: Message) -> object:
    return message.role, message.text, [(call.id, call.name) for call in message.requests]


def _parse_reply(body: object) -> Reply:
    if langchain.is_message(body):
        return langchain.parse_reply(body)
    if messages.is_message_list(body):
        body = {"output": body}
    if output := items(fields(body).get("output")):
        body = {
            **fields(body),
            "output": [messages.as_function_item(fields(one)) for one in output],
        }
    chunks: Sequence[object] = items(body)
    if isinstance(body, str) and body.lstrip().startswith(("data:", "event:")):
        lines = (line for line in body.split("\n") if line.startswith("data:"))
        chunks = [parse_json(line.removeprefix("data:")) for line in lines]
    if not chunks:
        return apis.parse_response(body)
    stream = StreamedReply()
    for chunk in filter(None, chunks):
        stream.add(chunk)
    return stream.reply


CHATS = FileFormat(
    "chats of OpenAI, Anthropic, Gemini, Bedrock, the Vercel AI SDK or LangChain", is_chat, read
)
