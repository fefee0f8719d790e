"""For a framework's hooks, where there is no function to `wrap` and activities are kept by hand."""

from collections.abc import Iterator
from contextlib import contextmanager

from shadowloop.records import attributes
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.annotate import annotate
from shadowloop.sdk.breaker import BreakerTripped, Unwind
from shadowloop.sdk.guard import CallBlocked
from shadowloop.sdk.position import current_scope

REFUSALS = (BreakerTripped, CallBlocked, Unwind)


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
