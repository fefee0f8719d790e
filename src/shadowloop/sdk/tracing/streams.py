"""Stand-ins for streams: each item passes straight through, and the activity ends with the last."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tracing.context import spare_context
from shadowloop.sdk.tracing.spans import BaseSpan

# Where Starlette's, Django's and Flask's responses keep a body that is still to be produced.
_RESPONSE_BODIES = ("body_iterator", "streaming_content", "response")
_WEB_FRAMEWORKS = ("starlette", "django", "werkzeug")
_NO_STREAMS = frozenset({str, dict, list, type(None)})


class _StandIn:
    """Answers as its target does, `isinstance` included."""

    __slots__ = ("_activity", "_target")

    def __init__(self, target: Any, activity: BaseSpan) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_activity", activity)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__


class _AnyStream(_StandIn):
    __slots__ = ()

    def _stops(self, error: BaseException, stop: type[Exception]) -> bool:
        """End the activity, and say whether a trip's answer takes the place of `error`."""
        activity: BaseSpan = self._activity
        if activity.ended:
            return False
        if isinstance(error, stop):
            activity.end()
            return activity.trip is not None
        activity.end(error=error)
        return activity.overrides(error)

    def __del__(self) -> None:
        self._activity.abandon()


class Stream(_AnyStream):
    __slots__ = ()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        return self._advance(self._target.__next__)

    def send(self, value: object) -> Any:
        return self._advance(self._target.send, value)

    def throw(self, *error: Any) -> Any:
        return self._advance(self._target.throw, *error)

    def _advance(self, method: Callable[..., Any], *args: object) -> Any:
        activity = self._activity
        try:
            with activity.position:
                item = method(*args)
        except BaseException as error:
            if self._stops(error, StopIteration) and activity.trip:
                return activity.answer(activity.trip)
            raise
        activity.add_item(item)
        return item

    def close(self) -> None:
        spare_context()
        try:
            with self._activity.position:
                if close := getattr(self._target, "close", None):
                    close()
        finally:
            self._activity.abandon()

    def __enter__(self) -> "Stream":
        self._target.__enter__()
        return self

    def __exit__(self, *exit_details: Any) -> Any:
        try:
            return self._target.__exit__(*exit_details)
        finally:
            self._activity.abandon()

    def __del__(self) -> None:
        if inspect.isgenerator(self._target) and self._target.gi_suspended:
            guarded(Stream.close)(self)  # its clean-up belongs inside the run
        super().__del__()


class AsyncStream(_AnyStream):
    __slots__ = ()

    def __aiter__(self) -> "AsyncStream":
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._advance_async(self._target.__anext__())

    def asend(self, value: object) -> Awaitable[Any]:
        return self._advance_async(self._target.asend(value))

    def athrow(self, *error: Any) -> Awaitable[Any]:
        return self._advance_async(self._target.athrow(*error))

    async def _advance_async(self, next_item: Awaitable[Any]) -> Any:
        activity = self._activity
        try:
            with activity.position:
                item = await next_item
        except BaseException as error:
            if self._stops(error, StopAsyncIteration) and activity.trip:
                return await activity.answer_async(activity.trip)
            raise
        activity.add_item(item)
        return item

    async def aclose(self) -> None:
        spare_context()
        close = getattr(self._target, "aclose", None) or getattr(self._target, "close", None)
        try:
            with self._activity.position:
                if close:
                    await awaited(close())
        finally:
            self._activity.abandon()

    close = aclose

    async def __aenter__(self) -> "AsyncStream":
        await self._target.__aenter__()
        return self

    async def __aexit__(self, *exit_details: Any) -> Any:
        try:
            return await self._target.__aexit__(*exit_details)
        finally:
            self._activity.abandon()


class _EitherStream(Stream, AsyncStream):  # type: ignore[misc]
    """Some gateways' streams can be read both ways."""

    __slots__ = ()


class _StreamOpener(_StandIn):
    """What the OpenAI and Anthropic clients' `stream()` helpers return, for use in `with`."""

    __slots__ = ()

    def __enter__(self) -> Any:
        try:
            with self._activity.position:
                return self._tap(self._target.__enter__())
        except BaseException as error:
            self._activity.end(error=error)
            raise

    def __exit__(self, *exit_details: Any) -> Any:
        try:
            return self._target.__exit__(*exit_details)
        finally:
            self._activity.abandon()

    async def __aenter__(self) -> Any:
        try:
            with self._activity.position:
                return self._tap(await self._target.__aenter__())
        except BaseException as error:
            self._activity.end(error=error)
            raise

    async def __aexit__(self, *exit_details: Any) -> Any:
        try:
            return await self._target.__aexit__(*exit_details)
        finally:
            self._activity.abandon()

    def _tap(self, helper: Any) -> Any:
        # Every way of reading a helper (events, `text_stream`, the final message) draws on this.
        if hasattr(helper, "_raw_stream"):
            helper._raw_stream = _stand_in(helper._raw_stream, self._activity)
        return helper


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def is_reply_stream(result: object) -> bool:
    """A client's stream, but not every iterator: a file or a cursor has no reply to wait for."""
    named_so = "Stream" in result.__class__.__name__ and isinstance(
        result, (Iterator, AsyncIterator)
    )
    return named_so or isinstance(result, (map, filter))


@guarded
def follow(result: Any, activity: BaseSpan) -> Any:
    """What to return so that the activity lasts as long as `result` streams, or else None."""
    if type(result) in _NO_STREAMS:
        return None
    if activity.is_stream(result):
        return _stand_in(result, activity)
    if result.__class__.__name__.endswith("StreamManager"):
        return _StreamOpener(result, activity)
    if any(kind.__module__.startswith(_WEB_FRAMEWORKS) for kind in type(result).__mro__):
        for name in _RESPONSE_BODIES:
            body = getattr(result, name, None)
            if activity.is_stream(body):
                setattr(result, name, _stand_in(body, activity))
                return result
    return None


def _stand_in(stream: Any, activity: BaseSpan) -> Any:
    if not hasattr(stream.__class__, "__anext__"):
        return Stream(stream, activity)
    kind = _EitherStream if hasattr(stream.__class__, "__next__") else AsyncStream
    return kind(stream, activity)
