"""A model stand-in over real HTTP: OpenAI chat and Responses, and Anthropic, streamed or not."""

import contextlib
import json
import threading
import uuid
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai

from tests.support.chats import says
from tests.support.playback import completion


@dataclass
class Raw:
    """An answer that is not a message."""

    status: int
    body: bytes = b'{"error": {"message": "refused"}}'
    headers: dict = field(default_factory=dict)


def is_probe(body):
    """Whether a request only asks if the provider is up."""
    return body.get("messages", body.get("input")) == [{"role": "user", "content": "Say OK."}]


class LocalServer:
    """An HTTP server on a free port, for a `with` block. A handler finds it in `server.owner`."""

    def __init__(self, handler):
        self._server = _Server(("127.0.0.1", 0), handler)
        self._server.owner = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class ModelServer(LocalServer):
    """`answer` takes a request's body, and gives an OpenAI chat message (with usage) or `Raw`.

    `keeps_alive` makes many calls cheaper, but an open connection then outlasts the server.
    """

    def __init__(self, *, keeps_alive=False):
        self.answer = lambda body: says("hello")
        self.named = lambda model: model  # the name in the reply, given that in the request
        self.after_event = lambda: None
        self.requests = []
        self.headers = []
        self.paths = []
        super().__init__(_KeepAliveHandler if keeps_alive else _Handler)
        self.url = f"{self.root}/v1"

    def answer_in_turn(self, *answers):
        remaining = iter(answers)
        self.answer = lambda body: next(remaining)

    def openai(self, kind=openai.OpenAI):
        return kind(base_url=self.url, api_key="live-key", max_retries=0)

    def anthropic(self, kind=anthropic.Anthropic):
        return kind(base_url=self.root, api_key="live-key", max_retries=0)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        models = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        models.requests.append(body)
        models.paths.append(self.path)
        models.headers.append(self.headers)
        answer = models.answer(body)
        with contextlib.suppress(ConnectionError):
            self._reply(body, answer)

    def _reply(self, body, answer):
        if isinstance(answer, Raw):
            self._send_whole(answer)
            return
        write, events = _FORMATS[self.path.partition("?")[0].rpartition("/")[2]]
        is_chat = write is completion
        whole = write(answer, self.server.owner.named(body["model"]))
        if not body.get("stream"):
            self._reply(body, Raw(200, json.dumps(whole).encode()))
            return
        self.close_connection = True  # That is how a stream ends.
        self._start(200, "text/event-stream", {})
        for event in events(whole):
            name = "" if is_chat else f"event: {event['type']}\n"
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            self.server.owner.after_event()
        if is_chat:
            self.wfile.write(b"data: [DONE]\n\n")

    def _send_whole(self, answer):
        self._start(answer.status, "application/json", answer.headers)
        self.wfile.write(answer.body)

    def _start(self, status, content_type, headers):
        self.send_response(status)
        for name, value in {"content-type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _KeepAliveHandler(_Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # An answer is sent in one piece, so this is not for a stream that must trickle.

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _send_whole(self, answer):
        length = {"content-length": len(answer.body)}
        super()._send_whole(replace(answer, headers=answer.headers | length))


def _pieces(text):
    return [text[start : start + 4] for start in range(0, len(text or ""), 4)]


def _openai_chunks(whole):
    choice = whole["choices"][0]
    deltas = [
        {"role": "assistant", "content": piece} for piece in _pieces(choice["message"]["content"])
    ]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        deltas.append({"role": "assistant", "tool_calls": [opening]})
        for piece in _pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    header = {**whole, "object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield {**header, "choices": [{"index": 0, "delta": delta}]}
    yield {
        **header,
        "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}],
    }
    yield {**header, "choices": [], "usage": whole["usage"]}


def _anthropic_message(message, model):
    content = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "tool_use" if message.get("tool_calls") else "end_turn",
        "usage": message.get("usage", {"input_tokens": 1, "output_tokens": 1}),
    }


def _anthropic_events(whole):
    opening = {"content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": {**whole, **opening}}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(block["text"])]
        elif block["type"] == "thinking":
            empty = {**block, "thinking": "", "signature": ""}
            deltas = [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block["signature"]},
            ]
        else:
            empty = {**block, "input": {}}
            pieces = _pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from (
            {"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas
        )
        yield {"type": "content_block_stop", "index": index}
    used = {"output_tokens": whole["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": used}
    yield {"type": "message_stop"}


def _response(message, model):
    unique = uuid.uuid4().hex
    output = []
    if message["content"]:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        output.append(
            {"type": "message", "id": f"msg_{unique}", "role": "assistant", "content": content}
        )
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        output.append({"type": "function_call", **ids, **call["function"]})
    used = message.get("usage") or {"prompt_tokens": 1, "completion_tokens": 1}
    return {
        "object": "response",
        "id": f"resp_{unique}",
        "created_at": 1,
        "model": model,
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": used["prompt_tokens"],
            "output_tokens": used["completion_tokens"],
            "total_tokens": used["prompt_tokens"] + used["completion_tokens"],
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _response_events(whole):
    opening = whole | {"output": [], "status": "in_progress", "usage": None}
    events = [("created", {"response": opening})]
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            place["content_index"] = 0
            part = item["content"][0]
            events.append(("output_item.added", {**place, "item": item | {"content": []}}))
            events.append(("content_part.added", {**place, "part": part | {"text": ""}}))
            kind, whole_text = "output_text.delta", part["text"]
        else:
            events.append(("output_item.added", {**place, "item": item | {"arguments": ""}}))
            kind, whole_text = "function_call_arguments.delta", item["arguments"]
        events += [
            (kind, {**place, "delta": piece, "logprobs": []}) for piece in _pieces(whole_text)
        ]
        events.append(("output_item.done", {**place, "item": item}))
    events.append(("completed", {"response": whole}))
    for number, (kind, event) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **event}


# By the last part of the path.
_FORMATS = {
    "completions": (completion, _openai_chunks),
    "responses": (_response, _response_events),
    "messages": (_anthropic_message, _anthropic_events),
}
