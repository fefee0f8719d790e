"""Anthropic's Messages API and Bedrock's Converse over real HTTP, with their rules and their cache.

Bedrock's shapes are checked against botocore's own model of the service.
"""

import base64
import copy
import functools
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import anthropic
import boto3
import botocore.session
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from botocore.config import Config
from botocore.validate import ParamValidator

from tests.support.model_server import LocalServer, _anthropic_events

AWS_LOGIN = {"AWS_ACCESS_KEY_ID": "test-id", "AWS_SECRET_ACCESS_KEY": "test-secret"}

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FIELDS = {*MessageCreateParamsBase.__annotations__, "stream", "temperature", "top_p", "top_k"}
_OLD_MODEL = re.compile(r"claude-3|claude-sonnet-4-2|llama|legacy")


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


def digest(*values):
    return base64.b64encode(hashlib.sha512(json.dumps(values).encode()).digest()).decode()


def text(content, **more):
    return {"type": "text", "text": content, **more}


def tool_use(name, call_id="toolu_1", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def blocks_of(content):
    return [text(content)] if isinstance(content, str) else content


class ClaudeServer(LocalServer):
    """`answer` takes a request in Anthropic's form, and gives blocks. Thinking is signed here."""

    def __init__(self):
        self.answer = lambda body: [text("hello")]
        self.requests, self.paths, self.headers, self.refusals = [], [], [], []
        self.cache, self._threads = set(), {}
        super().__init__(_Handler)
        self.url = self.root

    def forget(self):
        for kept in (self.requests, self.paths, self.headers, self.refusals, self.cache):
            kept.clear()

    def anthropic(self, kind=anthropic.Anthropic):
        return kind(base_url=self.url, api_key="live-key", max_retries=0)

    def boto3(self):
        login = {name.lower(): value for name, value in AWS_LOGIN.items()}
        config = Config(retries={"total_max_attempts": 1})
        return boto3.client(
            "bedrock-runtime", "us-east-1", endpoint_url=self.url, config=config, **login
        )

    def respond(self, body):
        if previous := body.get("thread", {}).get("previous_message_id"):
            require("system" not in body and "tools" not in body, "a thread keeps its system")
            held = self._threads.pop(previous)
            body = held | body | {"messages": held["messages"] + body["messages"]}
        check_messages(body)
        usage, written = self._usage(body)
        content = copy.deepcopy(self.answer(body))
        for block in content:
            if block["type"] == "thinking":
                block["signature"] = digest(block["thinking"], _system_text(body))
        self.cache |= written  # An entry can be read only once its request has been answered.
        reply = {"role": "assistant", "content": content}
        reply_id = f"msg_{hashlib.sha1(json.dumps(body).encode()).hexdigest()}"
        if "thread" in body:
            self._threads[reply_id] = body | {"messages": [*body["messages"], reply]}
        calls = any(block["type"] == "tool_use" for block in content)
        ending = {"stop_reason": "tool_use" if calls else "end_turn", "usage": usage}
        return {"id": reply_id, "type": "message", "model": body["model"], **reply, **ending}

    def _usage(self, body):
        blocks, prefixes, sizes = _all_blocks(body), [body["model"]], [0]
        for block in blocks:
            plain = json.dumps({**block, "cache_control": None}, sort_keys=True)
            prefixes.append(digest(prefixes[-1], plain))
            sizes.append(sizes[-1] + len(plain) // 4)
        points = [end for end, block in enumerate(blocks, 1) if "cache_control" in block]
        points += [len(blocks)] * ("cache_control" in body)
        last = max(points, default=0)
        read = max(
            (sizes[end] for end in range(last + 1) if prefixes[end] in self.cache), default=0
        )
        usage = {
            "input_tokens": sizes[-1] - sizes[last],
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": sizes[last] - read,
            "output_tokens": 10,
        }
        return usage, {prefixes[end] for end in points}


def check_messages(body):
    """Raise `Refused` for a request that Anthropic's API refuses."""
    for name in body.keys() - _FIELDS:
        raise Refused(f"{name}: Extra inputs are not permitted")
    require(body.get("max_tokens"), "max_tokens: Field required")
    _check_settings(body)
    turns = [(turn["role"], blocks_of(turn["content"])) for turn in body["messages"]]
    require(turns and turns[0][0] == "user", "messages: the first must have the user's role")
    seen, waiting, last_role = set(), [], None
    for role, blocks in turns:
        require(
            role in ("user", "assistant", "system") and role != last_role, "roles must alternate"
        )
        require(blocks, "messages must have non-empty content")
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(answers) == sorted(waiting), "each tool_use needs one tool_result next")
        require(
            all(one["type"] == "tool_result" for one in blocks[: len(answers)]), "results first"
        )
        waiting, last_role = [block["id"] for block in blocks if block["type"] == "tool_use"], role
        require(role == "assistant" or not waiting, "tool_use belongs to the assistant")
        require(len(seen | {*waiting}) == len(seen) + len(waiting), "tool_use ids must be unique")
        seen |= {*waiting}
    require(not waiting, "each tool_use needs one tool_result next")
    if last_role == "assistant":
        require("-5" not in body["model"].replace("4-5", ""), "this model has no prefill")
        require(not turns[-1][1][-1].get("text", "").endswith(" "), "trailing whitespace")
    blocks = _all_blocks(body)
    points = sum("cache_control" in holder for holder in (body, *blocks))
    require(points <= 4, "A maximum of 4 blocks with cache_control may be provided.")
    for block in blocks:
        _check_block(block, body)


def _check_block(block, body):
    match block.get("type"):
        case "text":
            require(block["text"].strip(), "text content blocks must contain non-whitespace text")
        case "tool_use":
            require(
                _NAME.fullmatch(block["id"]) and _NAME.fullmatch(block["name"]), "bad id or name"
            )
            require(isinstance(block["input"], dict), "tool_use.input must be an object")
        case "tool_result":
            require(block.get("content") or not block.get("is_error"), "an error needs content")
        case "thinking":
            is_signed = block["signature"] == digest(block["thinking"], _system_text(body))
            require(is_signed, "messages.1.content.0: Invalid `signature` in `thinking` block")
            require("cache_control" not in block, "thinking cannot be a cache point")
        case None:
            schema = block["input_schema"]
            require(_NAME.fullmatch(block["name"]), "tools.0.custom.name: bad pattern")
            require(schema.get("type") == "object" and "anyOf" not in schema, "bad input_schema")
            if block.get("strict"):
                _check_enforced(schema, body)


def _check_settings(body):
    thinking, choice = body.get("thinking", {}), body.get("tool_choice", {})
    require(body.get("tools") or not choice, "a choice of tool needs tools")
    require(0 <= body.get("temperature", 1) <= 1, "temperature: range: 0..1")
    if "opus-5" in body["model"]:
        require("temperature" not in body, "`temperature` is deprecated for this model.")
    if not _OLD_MODEL.search(body["model"]):
        require("temperature" not in body or "top_p" not in body, "only one of the two")
    if thinking.get("type") == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "bad budget_tokens")
        require(body.get("temperature", 1) == 1 and "top_k" not in body, "no sampling")
        require(choice.get("type") not in ("any", "tool"), "no forced tool")
        replies = [turn for turn in body["messages"] if turn["role"] == "assistant"]
        if blocks_of(body["messages"][-1]["content"])[0]["type"] == "tool_result":
            openings = {blocks_of(turn["content"])[0]["type"] for turn in replies}
            require(
                openings & {"thinking", "redacted_thinking"}, "the turn must begin with thought"
            )
    config = body.get("output_config", {})
    require(config.get("effort", "low") in ("low", "medium", "high", "xhigh", "max"), "bad level")
    if "format" in config:
        _check_enforced(config["format"]["schema"], body)


def _check_enforced(schema, body):
    require(
        not _OLD_MODEL.search(body["model"]), "This model doesn't support the outputConfig field."
    )
    require(schema.get("additionalProperties") is False, "objects must be closed")
    require('"minimum":' not in json.dumps(schema), "no numeric limits")


def _system_text(body):
    return [block["text"] for block in blocks_of(body.get("system", []))]


def _all_blocks(body):
    contents = [body.get("system", []), *(turn["content"] for turn in body["messages"])]
    return [*body.get("tools", []), *(block for one in contents for block in blocks_of(one))]


@functools.cache
def _converse_shape():
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("Converse").input_shape


def from_converse(body, model):
    """Return a Converse request in Anthropic's form. Raise `Refused` for Bedrock's own rules."""
    report = ParamValidator().validate({"modelId": model, **body}, _converse_shape())
    require(not report.has_errors(), report.generate_report())
    config, inference = body.get("toolConfig", {}), body.get("inferenceConfig", {})
    turns = [turn | {"content": _from_blocks(turn["content"])} for turn in body["messages"]]
    kinds = {block["type"] for turn in turns for block in turn["content"]}
    require(config or "tool_use" not in kinds, "The toolConfig field must be defined")
    if "llama" in model:
        require('"cachePoint"' not in json.dumps(body), "this model cannot cache")
        require('"status"' not in json.dumps(body), "this model takes no status")
    names = {"temperature": "temperature", "topP": "top_p"}
    request = {
        "model": model,
        "max_tokens": inference.get("maxTokens", 4096),
        "messages": turns,
        "system": _from_blocks(body.get("system", [])),
        "tools": _from_blocks(config.get("tools", [])),
        **{names[name]: inference[name] for name in names if name in inference},
        **body.get("additionalModelRequestFields", {}),
    }
    request.pop("anthropic_beta", None)
    for kind in config.get("toolChoice", ()):
        request["tool_choice"] = {"type": kind}
    if wanted := body.get("outputConfig", {}).get("textFormat"):
        schema = json.loads(wanted["structure"]["jsonSchema"]["schema"])
        request["output_config"] = {"format": {"schema": schema}}
    return request


def _from_blocks(blocks):
    converted = []
    for [(kind, value)] in (block.items() for block in blocks):
        match kind, value:
            case "cachePoint", _:
                require(converted, "There is nothing available to cache.")
                converted[-1]["cache_control"] = value
            case "text", _:
                converted.append(text(value))
            case "toolUse", _:
                call = tool_use(value["name"], value["toolUseId"])
                converted.append(call | {"input": value["input"]})
            case "toolResult", _:
                result = {"tool_use_id": value["toolUseId"], "content": value["content"]}
                converted.append({"type": "tool_result", **result})
            case "reasoningContent", {"reasoningText": thought}:
                converted.append({"type": "thinking", "thinking": thought["text"], **thought})
            case "toolSpec", _:
                converted.append(value | {"input_schema": value["inputSchema"]["json"]})
            case _:
                converted.append({"type": kind})
    return converted


def _to_converse(message):
    content = []
    for block in message["content"]:
        if block["type"] == "tool_use":
            call = {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}
            content.append({"toolUse": call})
        elif block["type"] == "thinking":
            thought = {"text": block["thinking"], "signature": block["signature"]}
            content.append({"reasoningContent": {"reasoningText": thought}})
        elif block["type"] == "redacted_thinking":
            content.append({"reasoningContent": {"redactedContent": block["data"]}})
        else:
            content.append({"text": block["text"]})
    names = ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens", "outputTokens")
    usage = dict(zip(names, message["usage"].values(), strict=True))
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": message["stop_reason"],
        "usage": usage | {"totalTokens": sum(usage.values())},
        "metrics": {"latencyMs": 1},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        claude, path = self.server.owner, self.path.partition("?")[0]
        content = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(content)
        claude.requests.append(body)
        claude.paths.append(path)
        claude.headers.append(self.headers)
        converse = re.fullmatch(r"/model/([^/:]+)/converse", path)
        try:
            if converse:
                message = claude.respond(from_converse(body, unquote(converse[1])))
                return self._send(200, json.dumps(_to_converse(message)))
            if path != "/v1/messages":
                return self._send(404, "{}")
            require(self.headers["anthropic-version"], "anthropic-version: header is required")
            if self.headers["anthropic-version"] != "2023-06-01":
                for name in body.keys() & {"temperature", "top_p", "top_k"}:
                    raise Refused(f"{name}: Extra inputs are not permitted")
            message = claude.respond(body)
        except Refused as refusal:
            claude.refusals.append(str(refusal))
            error = {"type": "invalid_request_error", "message": str(refusal)}
            whole = {"message": str(refusal)} if converse else {"type": "error", "error": error}
            return self._send(400, json.dumps(whole))
        if not body.get("stream"):
            return self._send(200, json.dumps(message))
        events = _anthropic_events(message)
        lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return self._send(200, "".join(lines), "text/event-stream")

    def _send(self, status, content, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass
