"""Records the `google-genai` client from its requests, and the tools that it runs by itself.

One call of this client can be a whole loop: with automatic function calling it asks the model, runs
Python functions and asks again. A chat also keeps its history out of sight. So the steps are taken
from the requests underneath. The patches do nothing outside `sl.model` and run mode.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from shadowloop.formats import gemini
from shadowloop.formats.values import fields, parse_json
from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import Patch, apply_once, around
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    current_interceptor,
)
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import NO_REQUEST, ModelRequest, WireRequest, read_body
from shadowloop.sdk.tracing.run import Scope, open_scope
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tool_call import OpenToolCall, claim_request
from shadowloop.sdk.tracing.tools import ToolDefinition

PACKAGE = "google.genai"
SENDERS = ("request", "request_streamed", "async_request", "async_request_streamed")
"""The methods of `BaseApiClient` through which every request goes."""

_ARGUMENTS = ("self", "http_method", "path", "request_dict", "http_options")
_IS_STREAMED = {"generateContent": False, "streamGenerateContent": True}

_is_patched = False


class GeminiClientCall(BaseSpan):
    """A call of one of the client's methods. It has no span, but each request inside it does."""

    records_client_request = False

    def __init__(self, scope: Scope, node: str | None) -> None:
        self.node = node or getattr(scope.model_call, "node", None)
        self._outer = scope.model_call
        super().__init__(None, scope._replace(model_call=self))

    def delegate(self) -> ModelRequest:
        return self._outer.delegate() if self._outer else NO_REQUEST


def patch_client() -> None:
    """Patch the client, which must be imported. Raises `RuntimeError` for an unknown version."""
    global _is_patched
    base = sys.modules[f"{PACKAGE}._api_client"].BaseApiClient
    utilities = sys.modules[f"{PACKAGE}._extra_utils"]
    patches = [Patch(base, name, partial(wrap, begin=_begin_request)) for name in SENDERS]
    apply_once(PACKAGE, [*patches, Patch(utilities, "get_function_map", around(_as_tools))])
    _is_patched = True


def patch_client_if_loaded() -> bool:
    """Return whether the client's requests are seen, after patching it if it is in use."""
    if not _is_patched and f"{PACKAGE}.client" in sys.modules:
        never_raises(patch_client)()
    return _is_patched


def read_request(args: Args, kwargs: Kwargs) -> WireRequest:
    """Return the request for a call of one of `SENDERS`, with what `extra_body` adds to it."""
    given = bind_arguments(_ARGUMENTS, args, kwargs)
    client, method, path, body = (given[name] for name in _ARGUMENTS[:-1])
    built = client._build_request(method, path, dict(body), given.get("http_options"))
    return WireRequest(method.lower(), "/" + path.partition("?")[0], built.data)


class _RequestCall(OpenModelCall):
    """One request. Its response, like each chunk of that, holds JSON text as its `body`."""

    def add_item(self, item: object) -> None:
        super().add_item(_body(item))


def _body(response: object) -> Any:
    return parse_json(fields(response).get("body"))


def _read_reply(response: object) -> Reply:
    return gemini.parse_response(body) if (body := _body(response)) else Reply()


def _recorded_scope() -> Scope | None:
    """Return the caller's scope, unless it is not to be recorded or a framework records it."""
    scope = open_scope()
    if scope is None or scope.model_call is None:
        return scope if current_interceptor() else None
    return None if scope.model_call.records_client_request else scope


def _begin_request(args: Args, kwargs: Kwargs) -> OpenModelCall | None:
    if (scope := _recorded_scope()) is None:
        return None
    sent = read_request(args, kwargs)
    model, _, action = sent.path[1:].rpartition(":")
    if action not in _IS_STREAMED:
        return None
    node = getattr(scope.model_call, "node", None)
    given = {"model": model, "stream": _IS_STREAMED[action], attributes.NODE: node}
    request = read_body({**sent.body, **given}, scope.run.memo)
    # A user's own model function has begun one step, which ends when the client has run its tools.
    if (step := scope.step) and step.chose_tools and not (step.is_manual or scope.in_tool):
        scope = scope._replace(step=None)
    provider = "gcp.vertex_ai" if args[0].vertexai else "gcp.gemini"
    return _RequestCall(scope, request, provider, _read_reply)


def _as_tools(get_function_map: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return the functions that the client may call by itself, each wrapped as a tool."""
    functions = get_function_map(*args, **kwargs)
    if not (current_interceptor() or _recorded_scope()):
        return functions
    # The others are MCP tools, whose session is intercepted in run mode.
    return {
        name: _as_tool(name, function) if callable(function) else function
        for name, function in functions.items()
    }


def _as_tool(name: str, function: Callable[..., Any]) -> Any:
    definition = ToolDefinition(None, name, None, None)

    def begin(args: Args, kwargs: Kwargs) -> OpenToolCall | None:
        if (scope := open_scope()) is None:
            return None
        return OpenToolCall(scope, definition, kwargs, claim_request(scope, name, kwargs))

    def describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
        return ToolInvocation(name, kwargs, function=function)

    return wrap(function, begin, Interception(function, describe))
