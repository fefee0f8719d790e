"""Show a framework's model call what the OpenAI or Anthropic client sends and receives for it.

This patches `request` on the two async client classes, because frameworks build and copy their
clients out of reach. Outside an attached agent's model call the patch only passes the call on.
"""

import functools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from shadowloop.sdk.activity import Activity
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.streams import follow
from shadowloop.sdk.wire import WireRequest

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
    scope = current_scope.get()
    call = scope.model_call if scope else None
    if not isinstance(call, TapListener) or call.ended:
        return None
    request = WireRequest.of(kwargs.get("options") or args[1])
    if not request.asks_a_model or not request.body:
        return None
    call.sent(provider, request.body)
    return call


class _Chunks(Activity):
    """Has no span: the model call ends when the framework is done with the stream."""

    def __init__(self, listener: TapListener) -> None:
        super().__init__(None, current_scope.get())
        self._listener = listener

    def is_stream(self, result: object) -> bool:
        return True

    def add_item(self, item: object) -> None:
        self._listener.received_chunk(item)
