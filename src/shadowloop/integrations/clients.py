"""Model calls whose content is read from the OpenAI or Anthropic client."""

import functools
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from shadowloop.formats import chat
from shadowloop.integrations.attachment import Attachment
from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Status
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tracing.model_call import OpenModelCall, read_provider_reply
from shadowloop.sdk.tracing.requests import NO_REQUEST, WireRequest, read_body
from shadowloop.sdk.tracing.run import Scope, current_scope, open_scope
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.streams import follow

# Show a framework's model call what the OpenAI or Anthropic client sends and receives for it.
#
# This patches `request` on the two async client classes, because frameworks build and copy their
# clients out of reach. Outside an attached agent's model call the patch only passes the call on.


_CLIENTS = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic"}

_tapped: set[str] = set()
_lock = threading.Lock()


class TapListener(ABC):
    """A model call that wants to be told. None of these may raise."""

    @abstractmethod
    def sent(self, provider: str, body: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def received(self, response: object) -> None: ...

    @abstractmethod
    def received_chunk(self, chunk: object) -> None: ...


@guarded
def tap_clients() -> None:
    """Tap, once each, the client libraries that the application has imported by now."""
    with _lock:
        for provider in _CLIENTS.keys() - _tapped:
            if client := getattr(sys.modules.get(provider), _CLIENTS[provider], None):
                client.request = _tap(client.request, provider)
                _tapped.add(provider)


def _tap(plain_request: Callable[..., Any], provider: str) -> Callable[..., Any]:
    @functools.wraps(plain_request)
    async def request(client: object, *args: Any, **kwargs: Any) -> Any:
        listener = _tell_listener(provider, args, kwargs)
        response = await plain_request(client, *args, **kwargs)
        if listener is None:
            return response
        if isinstance(response, AsyncIterator):
            return follow(response, _Chunks(listener)) or response
        listener.received(response)
        return response

    return request


@guarded
def _tell_listener(
    provider: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> TapListener | None:
    scope = current_scope()
    call = scope.model_call if scope else None
    if not isinstance(call, TapListener) or call.ended:
        return None
    request = WireRequest.of(kwargs.get("options") or args[1])
    if not request.asks_a_model or not request.body:
        return None
    call.sent(provider, request.body)
    return call


class _Chunks(BaseSpan):
    """Has no span: the model call ends when the framework is done with the stream."""

    def __init__(self, listener: TapListener) -> None:
        super().__init__(None, current_scope())
        self._listener = listener

    def is_stream(self, result: object) -> bool:
        return True

    def add_item(self, item: object) -> None:
        self._listener.received_chunk(item)


# A model call that begins in a framework's hook, and learns its content from the HTTP client.
#
# A framework rewrites messages, schemas and settings after its last hook, and drops part of the
# usage. So its own account is used only for a client that `client_tap` does not know.


UNKNOWN_CLIENT = "a client other than OpenAI's or Anthropic's"

Body = Mapping[str, Any]


def begin_client_call(
    attachment: Attachment,
    as_request: Callable[[], Body],
    as_response: Callable[[Any], Body],
    node: str | None = None,
) -> "ClientCall | None":
    """The two functions give the framework's account, in the shapes of OpenAI chat.

    `as_response` takes the call's result, or its stream's last item. `node` is who is speaking.
    """
    scope = open_scope()
    if scope is None:
        return None
    tap_clients()
    call = ClientCall(scope, attachment, as_request, as_response)
    if node is not None:
        call.span.set_attribute(attributes.NODE, node)
    return call


class ClientCall(OpenModelCall, TapListener):
    def __init__(
        self,
        scope: Scope,
        attachment: Attachment,
        as_request: Callable[[], Body],
        as_response: Callable[[Any], Body],
    ) -> None:
        super().__init__(scope, NO_REQUEST, None, self._reply_to)
        self._attachment = attachment
        self._as_request = as_request
        self._as_response = as_response
        self._was_sent = False
        self._received = Reply()
        self._last_item: object = None

    @guarded
    def sent(self, provider: str, body: Body) -> None:
        """A framework that retries or falls back sends several requests, and the last counts."""
        self._provider, self._streamed, self._received = provider, None, Reply()
        self.span.set_attribute(attributes.PROVIDER, provider)
        self.revise(read_body(body, self._run.memo))
        self._was_sent = True

    @guarded
    def received(self, response: object) -> None:
        self._received = read_provider_reply(response)

    def received_chunk(self, chunk: object) -> None:
        super().add_item(chunk)

    def add_item(self, item: object) -> None:
        if self._last_item is None and self._streamed is None:
            waited_s = time.monotonic() - self._started
            self.span.set_attribute(attributes.TIME_TO_FIRST_CHUNK, waited_s)
        self._last_item = item

    def record(self, result: object, status: Status) -> None:
        if not self._was_sent and not self._delegated:
            self._take_frameworks_request()
        self._attachment.offer(self._request.tools)
        super().record(self._last_item if result is None else result, status)

    @guarded
    def _take_frameworks_request(self) -> None:
        request = read_body(self._as_request(), self._run.memo)
        self.revise(request._replace(unrecorded=(UNKNOWN_CLIENT,)))

    def _reply_to(self, result: object) -> Reply:
        if self._received.message is not None or result is None:
            return self._received
        return chat.parse_reply(self._as_response(result))


def tool_request(call_id: str | None, name: str, arguments: object) -> Body:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
