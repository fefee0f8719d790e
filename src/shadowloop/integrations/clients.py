"""Records a framework's model call from what the OpenAI or Anthropic client sends and receives.

A framework rewrites messages, schemas and settings after its last hook, and drops part of the
usage. So a call begins in the hook but takes its content from the client, and the framework's own
version is used only with other clients. The async client classes are patched, because frameworks
build and copy their clients out of reach. Outside such a call, the patch does nothing.
"""

import functools
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from shadowloop.formats import chat
from shadowloop.integrations.attachment import Attachment
from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Status
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import tap_client
from shadowloop.sdk.tracing.model_call import OpenModelCall, read_provider_reply
from shadowloop.sdk.tracing.requests import NO_REQUEST, WireRequest, read_body
from shadowloop.sdk.tracing.run import Scope, current_scope, open_scope
from shadowloop.sdk.tracing.spans import BaseSpan

Body = Mapping[str, Any]

UNKNOWN_CLIENT = "a client other than OpenAI's or Anthropic's"

_CLIENTS = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic"}

_instrumented: set[str] = set()
_lock = threading.Lock()


def begin_client_call(
    attachment: Attachment,
    as_request: Callable[[], Body],
    as_response: Callable[[Any], Body],
    node: str | None = None,
) -> "ClientCall | None":
    """Begin a model call that takes its content from the client. Return None outside a run.

    Args:
        as_request: Returns the framework's version of the request, in OpenAI's chat format.
        as_response: Converts the call's result, or its stream's last item, to that format.
        node: The name of the agent that is speaking.
    """
    scope = open_scope()
    if scope is None:
        return None
    _tap_clients()
    call = ClientCall(scope, attachment, as_request, as_response)
    if node is not None:
        call.span.set_attribute(attributes.NODE, node)
    return call


def tool_request(call_id: str | None, name: str, arguments: object) -> Body:
    """Return a tool call in OpenAI's chat format."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


class ClientCall(OpenModelCall):
    """A framework's model call, which the tapped client tells of its request and its response."""

    def __init__(
        self,
        scope: Scope,
        attachment: Attachment,
        as_request: Callable[[], Body],
        as_response: Callable[[Any], Body],
    ) -> None:
        super().__init__(scope, NO_REQUEST, None, self._parse_reply)
        self._attachment = attachment
        self._as_request = as_request
        self._as_response = as_response
        self._was_sent = False
        self._received = Reply()
        self._last_item: object = None

    @never_raises
    def on_request(self, provider: str, body: Body) -> None:
        """Take a request from the client. If the framework sends several, the last counts."""
        self._provider, self._streamed, self._received = provider, None, Reply()
        self.span.set_attribute(attributes.PROVIDER, provider)
        self.revise(read_body(body, self._run.memo, provider))
        self._was_sent = True

    @never_raises
    def on_response(self, response: object) -> None:
        self._received = read_provider_reply(response)

    def on_chunk(self, chunk: object) -> None:
        super().add_item(chunk)

    def add_item(self, item: object) -> None:
        if self._last_item is None and self._streamed is None:
            waited_s = time.monotonic() - self._started
            self.span.set_attribute(attributes.TIME_TO_FIRST_CHUNK, waited_s)
        self._last_item = item

    def record(self, result: object, status: Status) -> None:
        if not self._was_sent and not self._delegated:
            self._use_framework_request()
        self._attachment.declare_tools(self._request.tools)
        super().record(self._last_item if result is None else result, status)

    @never_raises
    def _use_framework_request(self) -> None:
        request = read_body(self._as_request(), self._run.memo)
        self.revise(request._replace(unrecorded=(UNKNOWN_CLIENT,)))

    def _parse_reply(self, result: object) -> Reply:
        if self._received.message is not None or result is None:
            return self._received
        return chat.parse_response(self._as_response(result))


@never_raises
def _tap_clients() -> None:
    """Tap, once each, the client libraries that the application has imported by now."""
    with _lock:
        for provider in _CLIENTS.keys() - _instrumented:
            if client := getattr(sys.modules.get(provider), _CLIENTS[provider], None):
                tap_client(client, functools.partial(_begin_request, provider))
                _instrumented.add(provider)


def _begin_request(provider: str, request: WireRequest) -> "_ResponseTap | None":
    scope = current_scope()
    call = scope.model_call if scope else None
    if (
        not isinstance(call, ClientCall)
        or call.ended
        or not request.asks_a_model
        or not request.body
    ):
        return None
    call.on_request(provider, request.body)
    return _ResponseTap(call)


class _ResponseTap(BaseSpan):
    """Passes a client's response or chunks to the model call.

    It has no span, because the model call ends only when the framework is done with the response.
    """

    def __init__(self, call: ClientCall) -> None:
        super().__init__(None, current_scope())
        self._call = call

    def is_stream(self, result: object) -> bool:
        return isinstance(result, AsyncIterator)

    def add_item(self, item: object) -> None:
        self._call.on_chunk(item)

    def record(self, result: object, status: Status) -> None:
        if result is not None:
            self._call.on_response(result)
