"""Begin and end activities from inside a framework's hooks, where no error of ours may escape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from shadowloop.records import attributes
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.annotate import annotate
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped, Unwind
from shadowloop.sdk.guard import CallBlocked
from shadowloop.sdk.position import current_scope

P = ParamSpec("P")
A = TypeVar("A", bound=Activity)

REFUSALS = (BreakerTripped, CallBlocked, Unwind)


def begun(begin: Callable[P, A | None], /, *args: P.args, **kwargs: P.kwargs) -> A | None:
    """What `begin` gives, or None if it fails. Only one of `REFUSALS` is raised."""

    @guarded
    def attempt() -> A | Exception | None:
        try:
            return begin(*args, **kwargs)
        except (BreakerTripped, CallBlocked) as refusal:
            return refusal

    activity = attempt()
    if isinstance(activity, Exception):
        raise activity
    return activity


@contextmanager
def inside(activity: Activity) -> Iterator[None]:
    """Stand in the activity. An exception ends it; otherwise that is left to the caller."""
    try:
        with activity.position:
            yield
    except BaseException as error:
        activity.end(error=error)
        raise


def not_run(refusal: BaseException) -> str:
    """The result of a refused call. A history in which a call has none cannot be sent again."""
    if isinstance(refusal, CallBlocked):
        return str(refusal)
    return f"Not run: a breaker stopped the agent ({refusal})."


def suggest_conversation(conversation: object) -> None:
    """Use the framework's id, unless the application has given the run one of its own."""
    scope = current_scope.get()
    if scope is not None and attributes.CONVERSATION not in scope.run.shared:
        annotate(conversation=conversation)
