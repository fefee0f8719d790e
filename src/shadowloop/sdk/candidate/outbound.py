"""Checks the HTTP requests that a candidate sends to a model's address.

The sandbox lets everything through to an allowed address, but a provider also runs hosted tools and
keeps files and conversations. These checks allow a candidate only to call the model. They are
patched into Python's HTTP libraries, on which all model clients are built.
"""

import json
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import urljoin, urlsplit

from shadowloop.formats import gemini
from shadowloop.formats.anthropic import BEDROCK_FIELDS
from shadowloop.formats.gemini_contents import as_list, camel_fields
from shadowloop.formats.values import fields, items, text
from shadowloop.records.runs import Finding
from shadowloop.sdk.candidate.tool_replay import ToolReplayer, TurnOver
from shadowloop.sdk.patching import around, patch
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.requests import WireRequest

NEW_MODEL_ENDPOINT = "blocked_connection: a model at "
"""The prefix of the reason for a turn that needs another model's address.

The supervisor opens the address that follows, and runs the turn again.
"""

# In a worker of a service that gave no allow list, the addresses that are open for models alone.
model_endpoints: tuple[str, ...] | None = None

_PROVIDERS = (
    "api.openai.com:443",
    "api.anthropic.com:443",
    "generativelanguage.googleapis.com:443",
)
_BEDROCK = re.compile(r"bedrock-runtime(-fips)?\.[a-z\d-]+\.amazonaws\.com:443")
# Tools that the candidate runs itself, or that the provider runs to no effect outside the reply.
_HARMLESS_TOOLS = (
    *("function", "custom", "namespace", "tool_search", "web_search", "file_search"),
    *("code_interpreter", "code_execution", "image_generation"),
    *("google_search", "google_maps", "enterprise_web_search", "retrieval"),  # Gemini
    *("nova_grounding", "nova_code_interpreter"),  # Bedrock
)

# Only models have these paths. The next are common words, so their body has to name a model.
_MODEL_PATH = re.compile(
    r"(:(stream)?(generateContent|rawPredict)|/chat/completions"
    r"|/model/.+/(converse|invoke)[\w-]*)$",
    re.IGNORECASE,
)
_CHAT_PATH = re.compile(r"/(completions|responses|messages|chat|generate|interactions)/?$")
# Requests that compute an answer and change nothing.
_QUERY_PATH = re.compile(
    r"(/(embeddings|embed|rerank|moderations|tokenize|count_tokens|input_tokens|compact)"
    r"|/(audio/(speech|transcriptions|translations)|images/(generations|edits|variations))"
    r"|/vector_stores/[^/]+/search|:(countTokens|computeTokens|embedContent|batchEmbedContents)"
    r"|/publishers/google/models/[^/]*embedding[^/]*:predict"
    r"|/model/.+/count-tokens|/guardrail/.+/apply)$"
)
_CONVERSATION_PATH = re.compile(r"/conversations(/[^/]+/items)?$")
# A back end beside a model may have these paths too, so the body has to be a model's.
_COMMON_QUERY_PATH = re.compile(r"/(embed|rerank|moderations|tokenize|compact)$")
# Agents are served at these more often than models are. Ollama's and Cohere's are the exceptions.
_AGENT_PATH = re.compile(r"/(chat|generate)/?$")
_MODELS_AT_AGENT_PATHS = (":11434", "ollama.com:443", "api.cohere.com:443", "api.cohere.ai:443")
_QUESTION_KEYS = {"messages", "input", "prompt", "conversation", "previous_response_id"}
_PROVIDER_READS = {"models", "responses", "conversations", "files", "vector_stores"}
_READING_METHODS = ("get", "head", "options")


def refuse(rule: str, detail: str) -> NoReturn:
    """End the turn, or the entry's import, with a finding, before something acts for real."""
    if isinstance(replayer := current_interceptor(), ToolReplayer):
        replayer.stop("failed", f"{rule}: {detail}", Finding(None, rule, detail))
    raise TurnOver(detail)


def check_provider_request(request: WireRequest) -> None:
    """Refuse a request to a model's provider that could act or change what it stores."""
    if request.method in _READING_METHODS:
        return
    replayer = current_interceptor()
    conversation = request.body.get("conversation")
    ids = [*request.path.split("/"), fields(conversation).get("id", conversation)]
    if isinstance(replayer, ToolReplayer) and any(
        part in replayer.turn_request.live_ids for part in ids
    ):
        harm = "the request would change history that the provider keeps for the live agent"
        refuse("hosted_tool", harm)
    # A reply in a thread can be continued only once, so the live agent would lose its thread.
    continued = text(fields(request.body.get("thread")).get("previous_message_id"))
    if continued and not (isinstance(replayer, ToolReplayer) and continued in replayer.reply_ids):
        refuse("hosted_tool", "the request would continue a thread that this turn did not begin")
    if _reuses_a_container(request.body):
        refuse("hosted_tool", "the request names a container, which may be the live agent's")
    if hosted := _hosted_tool(request.body):
        harm = f"the request offered a tool of type {hosted}, which could act for real"
        refuse("hosted_tool", harm)
    is_harmless = request.method == "post" and (
        _is_chat(request)
        or _is_query(request)
        or (
            _CONVERSATION_PATH.search(request.path) and request.body.keys() <= {"items", "metadata"}
        )
    )
    if not is_harmless:
        _refuse_other_request(request)


def check_http_request(method: str, url: str, body: object) -> None:
    """Check a request of any HTTP library. `body` is as that library was given it."""
    address, endpoint = urlsplit(url), endpoint_of(url)
    is_model_only = endpoint in (model_endpoints or ())
    is_provider = is_model_only or endpoint in _PROVIDERS or _BEDROCK.fullmatch(endpoint)
    paths = _CHAT_PATH, _MODEL_PATH, _QUERY_PATH
    if not (is_provider or any(pattern.search(address.path) for pattern in paths)):
        return
    request = WireRequest(method.lower(), address.path, _parse(body))
    is_chat = _is_chat(request)
    asks_a_model = is_chat or (bool(_QUERY_PATH.search(request.path)) and "model" in request.body)
    if is_provider or asks_a_model:
        check_provider_request(request)
    is_read = request.method in _READING_METHODS
    if is_model_only and is_read and _PROVIDER_READS.isdisjoint(request.path.split("/")):
        _refuse_other_request(request)
    may_be_agent = _AGENT_PATH.search(request.path) and not endpoint.endswith(
        _MODELS_AT_AGENT_PATHS
    )
    if is_chat and may_be_agent and model_endpoints is not None:
        refuse("blocked_connection", f"POST {request.path} at {endpoint}, which may be an agent")

    if not isinstance(replayer := current_interceptor(), ToolReplayer):
        return
    if asks_a_model and model_endpoints is not None and not is_model_only:
        finding = Finding(None, "blocked_connection", endpoint)
        replayer.stop("failed", NEW_MODEL_ENDPOINT + endpoint, finding)
    if is_chat:
        replayer.model_request_sent(request.body)


def endpoint_of(url: str) -> str:
    """Return the `host:port` of a URL, as an allow list writes it."""
    address = urlsplit(url)
    host, port = address.hostname or "", address.port or (80 if address.scheme == "http" else 443)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _refuse_other_request(request: WireRequest) -> NoReturn:
    refuse("blocked_connection", f"{request.method.upper()} {request.path} at a model's address")


def _is_query(request: WireRequest) -> bool:
    if _COMMON_QUERY_PATH.search(request.path):
        return "model" in request.body or request.body.keys() == {"input"}
    return bool(_QUERY_PATH.search(request.path))


def _is_chat(request: WireRequest) -> bool:
    if request.method != "post":
        return False
    # A stored prompt of the Responses API names the model in the request's place.
    has_prompt = request.path.endswith("/responses") and "prompt" in request.body
    has_question = not _QUESTION_KEYS.isdisjoint(request.body)
    names_a_model = has_prompt or ("model" in request.body and has_question)
    return bool(
        _MODEL_PATH.search(request.path) or (names_a_model and _CHAT_PATH.search(request.path))
    )


def _reuses_a_container(body: Mapping[str, Any]) -> bool:
    holders = (body, fields(body.get(BEDROCK_FIELDS)), *map(fields, items(body.get("tools"))))
    containers = (holder.get("container") for holder in holders)
    return any(text(fields(container).get("id", container)) for container in containers)


def _hosted_tool(body: Mapping[str, Any]) -> str | None:
    tools = [fields(tool) for tool in as_list(body.get("tools"))]
    # Gemini names a tool's kind by a key.
    keyed = gemini.parse_request({"tools": [tool for tool in tools if "type" not in tool]}).tools
    kinds = [text(fields(tool).get("type")) or "function" for tool in (*tools, *keyed)]
    sources = (camel_fields(tool.get("retrieval")) for tool in tools)
    kinds += ["external_api" for source in sources if "externalApi" in source]
    kinds += ["mcp"] if body.get("mcp_servers") else []
    for tool in map(fields, items(fields(body.get("toolConfig")).get("tools"))):
        kinds += [str(fields(tool["systemTool"]).get("name"))] if "systemTool" in tool else []
    acting = next((kind for kind in kinds if not kind.startswith(_HARMLESS_TOOLS)), None)
    passed_on = fields(body.get(BEDROCK_FIELDS))
    return acting or (_hosted_tool(passed_on) if passed_on else None)


def _parse(body: object) -> dict[str, Any]:
    if isinstance(body, (str, bytes, bytearray)):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return {}
    return body if isinstance(body, dict) else {}


def _watch_httpx(httpx: ModuleType) -> None:
    def check(_: object, request: Any) -> None:
        body = request.read() if isinstance(request.stream, httpx.ByteStream) else None
        check_http_request(request.method, str(request.url), body)

    check_before(httpx.HTTPTransport, "handle_request", check)
    check_before(httpx.AsyncHTTPTransport, "handle_async_request", check)


def _watch_aiohttp(client: ModuleType) -> None:
    def check(session: Any, method: str, str_or_url: Any, **options: Any) -> None:
        body = options.get("json") or options.get("data")
        check_http_request(method, str(session._build_url(str_or_url)), body)

    check_before(client.ClientSession, "_request", check)


def _watch_http_client(client: ModuleType) -> None:
    """Patch `http.client`, through which `urllib` sends."""
    check_before(client.HTTPConnection, "request", _check_connection)


def _watch_urllib3(connection: ModuleType) -> None:
    """Patch `urllib3`, through which `requests` and `botocore` send.

    Before version 2 it used the method of `http.client`, which is already patched.
    """
    if "is_connected" in vars(connection.HTTPConnection):
        check_before(connection.HTTPConnection, "request", _check_connection)


def _check_connection(
    connection: Any, method: str, url: str, body: object = None, *_: object, **__: object
) -> None:
    host = f"[{connection.host}]" if ":" in connection.host else connection.host
    check_http_request(method, urljoin(f"http://{host}:{connection.port}", url), body)


HTTP_LIBRARIES: dict[str, Callable[[ModuleType], None]] = {
    "aiohttp.client": _watch_aiohttp,
    "http.client": _watch_http_client,
    "httpx": _watch_httpx,
    "httpx2": _watch_httpx,
    "urllib3.connection": _watch_urllib3,
}
"""Maps each HTTP library's module to the function that patches it."""


def check_before(owner: type, name: str, check: Callable[..., None]) -> None:
    """Patch a method so that `check` is called with its arguments first."""

    def checked(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return method(*args, **kwargs)

    patch(owner, name, around(checked))
