"""Activities that pass a framework's call on to our record of it, translating what came of it."""

from typing import Any, Self

from opentelemetry import context as otel

from shadowloop.records import attributes
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.hooks import suggest_conversation
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import Position, current_scope
from shadowloop.sdk.requests import NO_REQUEST, Request

Outcome = tuple[object, BaseException | None]


class Relay(Activity):
    """Code that runs inside one finds it with `current`.

    It is kept in the OpenTelemetry context, so it goes wherever a position does: into a resumed
    generator, a task or a thread pool.
    """

    noted: BaseException | None = None  # what ended the call, though the framework did not raise it

    def __init__(self, inner: Activity | None) -> None:
        self.inner = inner
        self.ended = False
        with inner.position if inner else Position(current_scope.get(), otel.get_current()):
            self.position = Position(current_scope.get(), otel.set_value(self._key(), self))

    @classmethod
    def _key(cls) -> str:
        """A key a class, so that each framework sees only its own."""
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def current(cls) -> Self | None:
        relay = otel.get_value(cls._key())
        return relay if isinstance(relay, cls) and not relay.ended else None

    @property
    def trip(self) -> BreakerTripped | None:
        return self.inner.trip if self.inner else None

    def overrides(self, error: BaseException) -> bool:
        return self.inner is not None and self.inner.overrides(error)

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        """The result and error to record, given the framework's."""
        return result, error

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        was_open, self.ended = not self.ended, True
        if was_open and self.inner:
            error = error or self.noted
            self.inner.end(*(guarded(self.outcome)(result, error) or (None, error)))


class AttachedRun(Relay):
    """One call of an attached agent: a run of its own, or a part of the run around it."""

    def __init__(self, attachment: Attachment, conversation: object) -> None:
        super().__init__(attachment.begin_run())
        self.attachment = attachment
        with self.position:
            suggest_conversation(conversation)

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        """The breaker's fallback, in the shape that the agent's caller expects."""
        return fallback

    def answer(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.again()
        return self.as_result(self.inner.answer(trip), trip)

    async def answer_async(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.again()
        return self.as_result(await self.inner.answer_async(trip), trip)

    def begin_model_call(
        self, request: Request | None, provider: str | None, read_reply: Any, node: object
    ) -> ModelCall | None:
        """A request that could not be read still opens a step, so that the breaker counts it."""
        call = self.attachment.begin_model_call(request or NO_REQUEST, provider, read_reply)
        if call and isinstance(node, str):
            call.span.set_attribute(attributes.NODE, node)
        return call
