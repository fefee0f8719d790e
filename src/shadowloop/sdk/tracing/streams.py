"""Proxies that pass a stream's items straight through, and end the operation with the last."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tracing.context import protect_context_from_gc
from shadowloop.sdk.tracing.spans import BaseSpan

# Where Starlette's, Django's and Flask's responses keep a body that is still to be produced.
_RESPONSE_BODIES = ("body_iterator", "streaming_content", "response")
_WEB_FRAMEWORKS = ("starlette", "django", "werkzeug")
_PLAIN_TYPES = frozenset({str, dict, list, type(None)})


@never_raises
def wrap_stream(result: Any, operation: BaseSpan) -> Any:
    """Return a proxy that keeps the operation open while `result` streams, or else None."""
    if type(result) is dict and _is_event_stream(events := result.get("stream")):
        result["stream"] = _event_stream_proxy(events, operation)  # from `converse_stream`
        return result
    if type(result) in _PLAIN_TYPES:
        return None
    if _is_event_stream(result):
        return _event_stream_proxy(result, operation)
    if operation.is_stream(result):
        return _stream_proxy(result, operation)
    if result.__class__.__name__.endswith("StreamManager"):
        return _StreamManager(result, operation)
    if any(kind.__module__.startswith(_WEB_FRAMEWORKS) for kind in type(result).__mro__):
        for name in _RESPONSE_BODIES:
            body = getattr(result, name, None)
            if operation.is_stream(body):
                setattr(result, name, _stream_proxy(body, operation))
                return result
    return None


def is_reply_stream(result: object) -> bool:
    """Return whether an agent's result is a reply that is still being produced.

    Not every iterator is one: a run does not wait for a file or a cursor to be read.
    """
    is_client_stream = "Stream" in result.__class__.__name__ and isinstance(
        result, (Iterator, AsyncIterator)
    )
    return is_client_stream or isinstance(result, (map, filter))


class _Proxy:
    """Forwards attributes to its target, and passes for it in `isinstance`."""

    __slots__ = ("_operation", "_target")

    def __init__(self, target: Any, operation: BaseSpan) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_operation", operation)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__


class _BaseStream(_Proxy):
    __slots__ = ()

    def _end_on(self, error: BaseException, stop: type[Exception]) -> bool:
        """End the operation, and return whether a trip replaces `error`."""
        operation: BaseSpan = self._operation
        if operation.ended:
            return False
        if isinstance(error, stop):
            operation.end()
            return operation.trip is not None
        operation.end(error=error)
        return operation.trip_replaces(error)

    def __del__(self) -> None:
        self._operation.abandon()


class _SyncStream(_BaseStream):
    __slots__ = ()

    def __iter__(self) -> "_SyncStream":
        return self

    def __next__(self) -> Any:
        return self._advance(self._target.__next__)

    def send(self, value: object) -> Any:
        return self._advance(self._target.send, value)

    def throw(self, *error: Any) -> Any:
        return self._advance(self._target.throw, *error)

    def _advance(self, method: Callable[..., Any], *args: object) -> Any:
        operation = self._operation
        try:
            with operation.active:
                item = method(*args)
        except BaseException as error:
            if self._end_on(error, StopIteration) and operation.trip:
                return operation.resolve_trip(operation.trip)
            raise
        operation.add_item(item)
        return item

    def close(self) -> None:
        protect_context_from_gc()
        try:
            with self._operation.active:
                if close := getattr(self._target, "close", None):
                    close()
        finally:
            self._operation.abandon()

    def __enter__(self) -> "_SyncStream":
        self._target.__enter__()
        return self

    def __exit__(self, *exit_details: Any) -> Any:
        try:
            return self._target.__exit__(*exit_details)
        finally:
            self._operation.abandon()

    def __del__(self) -> None:
        if inspect.isgenerator(self._target) and self._target.gi_suspended:
            # The generator's clean-up code must run inside the operation.
            never_raises(_SyncStream.close)(self)
        super().__del__()


class _AsyncStream(_BaseStream):
    __slots__ = ()

    def __aiter__(self) -> "_AsyncStream":
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._advance_async(self._target.__anext__())

    def asend(self, value: object) -> Awaitable[Any]:
        return self._advance_async(self._target.asend(value))

    def athrow(self, *error: Any) -> Awaitable[Any]:
        return self._advance_async(self._target.athrow(*error))

    async def _advance_async(self, next_item: Awaitable[Any]) -> Any:
        operation = self._operation
        try:
            with operation.active:
                item = await next_item
        except BaseException as error:
            if self._end_on(error, StopAsyncIteration) and operation.trip:
                return await operation.resolve_trip_async(operation.trip)
            raise
        operation.add_item(item)
        return item

    async def aclose(self) -> None:
        protect_context_from_gc()
        close = getattr(self._target, "aclose", None) or getattr(self._target, "close", None)
        try:
            with self._operation.active:
                if close:
                    await _maybe_await(close())
        finally:
            self._operation.abandon()

    close = aclose

    async def __aenter__(self) -> "_AsyncStream":
        await self._target.__aenter__()
        return self

    async def __aexit__(self, *exit_details: Any) -> Any:
        try:
            return await self._target.__aexit__(*exit_details)
        finally:
            self._operation.abandon()


class _DualStream(_SyncStream, _AsyncStream):  # type: ignore[misc]
    """A stream that can be read both sync and async, as those of some gateways can."""

    __slots__ = ()


class _BaseEvents(_Proxy):
    """A proxy for an event stream of AWS, which is iterable but no iterator, and closes at once."""

    __slots__ = ("_events",)

    def __init__(self, target: Any, operation: BaseSpan, events: Any) -> None:
        super().__init__(target, operation)
        object.__setattr__(self, "_events", _stream_proxy(events, operation))

    def close(self) -> None:
        try:
            self._target.close()
        finally:
            self._operation.abandon()


class _SyncEvents(_BaseEvents):
    __slots__ = ()

    def __iter__(self) -> Any:
        return self._events


class _AsyncEvents(_BaseEvents):
    __slots__ = ()

    def __aiter__(self) -> Any:
        return self._events


class _StreamManager(_Proxy):
    """A proxy for the context manager that the OpenAI and Anthropic clients' `stream()` returns."""

    __slots__ = ()

    def __enter__(self) -> Any:
        try:
            with self._operation.active:
                return self._tap(self._target.__enter__())
        except BaseException as error:
            self._operation.end(error=error)
            raise

    def __exit__(self, *exit_details: Any) -> Any:
        try:
            return self._target.__exit__(*exit_details)
        finally:
            self._operation.abandon()

    async def __aenter__(self) -> Any:
        try:
            with self._operation.active:
                return self._tap(await self._target.__aenter__())
        except BaseException as error:
            self._operation.end(error=error)
            raise

    async def __aexit__(self, *exit_details: Any) -> Any:
        try:
            return await self._target.__aexit__(*exit_details)
        finally:
            self._operation.abandon()

    def _tap(self, helper: Any) -> Any:
        # Every way of reading a helper (events, `text_stream`, the final message) draws on this.
        if hasattr(helper, "_raw_stream"):
            helper._raw_stream = _stream_proxy(helper._raw_stream, self._operation)
        return helper


async def _maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _is_event_stream(value: object) -> bool:
    return value.__class__.__module__ in ("botocore.eventstream", "aiobotocore.eventstream")


def _event_stream_proxy(stream: Any, operation: BaseSpan) -> Any:
    if hasattr(stream.__class__, "__aiter__"):
        return _AsyncEvents(stream, operation, aiter(stream))
    return _SyncEvents(stream, operation, iter(stream))


def _stream_proxy(stream: Any, operation: BaseSpan) -> Any:
    if not hasattr(stream.__class__, "__anext__"):
        return _SyncStream(stream, operation)
    kind = _DualStream if hasattr(stream.__class__, "__next__") else _AsyncStream
    return kind(stream, operation)
