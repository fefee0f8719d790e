"""The Gemini API over real HTTP, with its documented rules, and Bedrock's streamed Converse.

The shapes of Gemini's fields are checked against the types of Google's own client.
"""

import base64
import json
import re
import struct
import zlib
from http.server import BaseHTTPRequestHandler

import boto3
from google import genai
from google.genai import types

from tests.support.model_server import LocalServer

SIGNATURE = b"\xfb\xff\xfe sealed by the model"
USAGE = {"promptTokenCount": 1000, "cachedContentTokenCount": 400}
USAGE |= {"candidatesTokenCount": 20, "thoughtsTokenCount": 80, "totalTokenCount": 1100}

_PATH = re.compile(
    r"/(?:v1beta|v1|v1(?:beta1)?/(?:projects/\w+/locations/[\w-]+/)?publishers/google)"
    r"/models/([\w.-]+):(generateContent|streamGenerateContent\?alt=sse)"
)
_TYPES = {
    "contents": types.Content,
    "systemInstruction": types.Content,
    "tools": types.Tool,
    "toolConfig": types.ToolConfig,
    "generationConfig": types.GenerationConfig,
    "safetySettings": types.SafetySetting,
}
_DATA = {"text", "inlineData", "fileData", "functionCall", "functionResponse"}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")


def call(name, **args):
    return {"functionCall": {"name": name, "args": args}}


def results_in(body):
    parts = body["contents"][-1]["parts"]
    return [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]


def check_request(body, model):
    """Raise `ValueError` or `AssertionError` for a request that the API refuses."""
    for name in body.keys() - {"store", "labels", "cachedContent", "serviceTier"}:
        assert name in _TYPES, f"Unknown name {name}"
        for value in body[name] if isinstance(body[name], list) else [body[name]]:
            _TYPES[name].model_validate_json(json.dumps(value))
    _check_contents(body["contents"], model)
    functions = [
        one for tool in body.get("tools", ()) for one in tool.get("functionDeclarations", ())
    ]
    for function in functions:
        assert _NAME.fullmatch(function["name"]), "Invalid function name"
        assert not {"parameters", "parametersJsonSchema"} <= function.keys(), "two schemas"
        assert function.get("parametersJsonSchema", {"type": "object"})["type"] == "object"
    calling = body.get("toolConfig", {}).get("functionCallingConfig", {})
    assert functions or not calling, "Function calling config is set without declarations"
    if names := calling.get("allowedFunctionNames"):
        assert calling["mode"] in ("ANY", "VALIDATED"), "allowed names need the mode ANY"
        assert {*names} <= {function["name"] for function in functions}, "an undeclared name"
    config = body.get("generationConfig", {})
    assert len(config.get("stopSequences", ())) <= 5, "at most 5 stop sequences"
    assert abs(config.get("seed", 0)) <= 2**31, "the seed is an int32"
    assert not config.keys() & {"presencePenalty", "frequencyPenalty"}, "Penalty is not enabled"
    if config.keys() & {"responseSchema", "responseJsonSchema"}:
        assert "responseMimeType" in config, "a schema needs a MIME type"
    if functions and config.get("responseMimeType") == "application/json":
        assert calling.get("mode") != "ANY", "Forced function calling with JSON is unsupported"
        assert "gemini-3" in model or calling.get("mode") == "NONE", "tools with JSON"
    thinking = {
        name.replace("_", "").lower(): value
        for name, value in config.get("thinkingConfig", {}).items()
    }
    assert not {"thinkinglevel", "thinkingbudget"} <= thinking.keys(), "a level or a budget"
    assert "gemini-3" in model or "thinkinglevel" not in thinking, "levels are not supported"
    assert "2.0" not in model or not thinking, "thinking is not supported"
    if "-pro" in model:
        assert thinking.get("thinkingbudget") != 0, "this model only works in thinking mode"
        assert thinking.get("thinkinglevel") != "MINIMAL", "MINIMAL is not supported"


def _check_contents(contents, model):
    assert contents, "contents is not specified"
    assert contents[-1]["role"] == "user", "a request must not end with a model turn"
    waiting, unsigned, last_role = [], False, None
    for content in contents:
        role, parts = content["role"], content["parts"]
        assert role in ("user", "model") and parts, "a content needs a valid role and parts"
        for part in parts:
            assert len(_DATA & part.keys()) == 1, "a part holds one kind of data"
            assert part.get("text") != "" or "thoughtSignature" in part, "empty text"
            seal = part.get("thoughtSignature", "skip_thought_signature_validator")
            if not seal.startswith("skip_") and base64.urlsafe_b64decode(seal) != SIGNATURE:
                raise ValueError("Corrupted thought signature.")
        calls = [part for part in parts if "functionCall" in part]
        answers = [part["functionResponse"]["name"] for part in parts if "functionResponse" in part]
        if role == "user":
            assert not calls and sorted(answers) == sorted(waiting), "one response for each call"
            waiting, unsigned = [], unsigned and bool(answers)
        else:
            assert not answers and (last_role or not calls), "a call must follow a user turn"
            unsigned |= bool(calls) and not waiting and "thoughtSignature" not in calls[0]
            waiting += [part["functionCall"]["name"] for part in calls]
            assert all(map(_NAME.fullmatch, waiting)), "Invalid function name"
        last_role = role
    assert not (unsigned and "gemini-3" in model), "Function call is missing a thought_signature"


class GeminiServer(LocalServer):
    """`answer` takes a request's body, and gives parts or a whole response. Calls are signed here.

    For Bedrock it gives one block.
    """

    def __init__(self):
        self.answer = lambda body: [{"text": "hello there"}]
        self.requests, self.paths, self.refusals = [], [], []
        super().__init__(_Handler)
        self.url = self.root

    def client(self, **options):
        unverified = {"verify": False}  # Loading the certificates is slow, and this is plain HTTP.
        http = {"base_url": self.url, "client_args": unverified, "async_client_args": unverified}
        return genai.Client(api_key="live-key", http_options=http, **options)

    def boto3(self):
        login = {"aws_access_key_id": "test-id", "aws_secret_access_key": "test-secret"}
        return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=self.url, **login)


def _response(parts, model, last=True):
    ending = {"finishReason": "STOP"} if last else {}
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, **ending}],
        "usageMetadata": USAGE if last else {"promptTokenCount": 1000},
        "modelVersion": model,
    }


def _signed(parts):
    first = next((part for part in parts if "functionCall" in part), None)
    seal = {"thoughtSignature": base64.b64encode(SIGNATURE).decode()}
    return [part | seal if part is first else part for part in parts]


def _pieces(parts):
    for part in parts:
        text = part.get("text")
        yield from [part | {"text": text[:4]}, part | {"text": text[4:]}] if text else [part]


def _event(kind, payload):
    """Return one message in the binary framing of AWS's event streams."""
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in ((":message-type", "event"), (":event-type", kind))
    )
    content = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", len(content) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + content
    return message + struct.pack(">I", zlib.crc32(message))


def _converse(block, streamed):
    use = block.get("toolUse")
    stop = {"stopReason": "tool_use" if use else "end_turn"}
    usage = {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100}
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}
    if not streamed:
        output = {"message": {"role": "assistant", "content": [block]}}
        return json.dumps({"output": output, **stop, **metadata}).encode()
    events = [("messageStart", {"role": "assistant"})]
    if use:
        start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
        events.append(("contentBlockStart", {"contentBlockIndex": 0, "start": start}))
    for delta in _pieces([{"text": json.dumps(use["input"])} if use else block]):
        delta = {"toolUse": {"input": delta["text"]}} if use else delta
        events.append(("contentBlockDelta", {"contentBlockIndex": 0, "delta": delta}))
    events += [("contentBlockStop", {"contentBlockIndex": 0}), ("messageStop", stop)]
    return b"".join(_event(*event) for event in [*events, ("metadata", metadata)])


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        gemini = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        gemini.requests.append(body)
        gemini.paths.append(self.path)
        if "/converse" in self.path:
            return self._send(200, _converse(gemini.answer(body), self.path.endswith("stream")))
        if not (found := _PATH.fullmatch(self.path)):
            return self._send(404, b"{}")
        model = found[1]
        try:
            check_request(body, model)
        except (AssertionError, ValueError) as refusal:
            gemini.refusals.append(str(refusal))
            error = {"code": 400, "message": str(refusal), "status": "INVALID_ARGUMENT"}
            return self._send(400, json.dumps({"error": error}).encode())
        answer = gemini.answer(body)
        if found[2] == "generateContent":
            whole = answer if isinstance(answer, dict) else _response(_signed(answer), model)
            return self._send(200, json.dumps(whole).encode())
        pieces = list(_pieces(_signed(answer)))
        chunks = (_response([piece], model, piece is pieces[-1]) for piece in pieces)
        return self._send(
            200, "".join(f"data: {json.dumps(one)}\r\n\r\n" for one in chunks).encode()
        )

    def _send(self, status, content):
        self.send_response(status)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
