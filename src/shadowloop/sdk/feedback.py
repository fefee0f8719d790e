"""`feedback`, which gives a run its outcome at any time, and the ways to learn a run's id."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import trace

from shadowloop.records import attributes
from shadowloop.records.base import is_derived_id
from shadowloop.records.settings import read_switch
from shadowloop.sdk.annotations import export_unsampled, label_text
from shadowloop.sdk.errors import never_raises, warn_once
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.run import current_scope, run_id_lists
from shadowloop.sdk.tracing.snapshots import Snapshot

MAX_COMMENT_CHARS = 10_000

_last_given_ns = 0


def feedback(
    *,
    agent: str | None = None,
    conversation: object = None,
    case: object = None,
    run_id: str | None = None,
    success: bool,
    comment: str | None = None,
) -> None:
    """Record whether a run, a conversation or a case succeeded, whenever you learn it.

    Call it from any process, before or after the run. It is exported as a span, and is never
    sampled out. The latest feedback on a run sets its `success`. In a shadow it does nothing.

    Name one of `conversation`, `case` and `run_id`. Inside a run, naming none means that run.

    Args:
        agent: The agent's name. Inside a run, the default is that run's agent.
        conversation: The id that was given to `annotate(conversation=...)`. Its last turn is set.
        case: The id that was given to `annotate(case=...)`. The last turn of its latest attempt
            is set.
        run_id: The id of one run, from `run_id` or `collect_run_ids`.
        success: Whether the goal was achieved.
        comment: Why, in anybody's words. It is masked, cut at 10,000 characters, and left out if
            content is not captured.

    Example:
        sl.feedback(agent="support", conversation=chat.id, success=False, comment="Wrong order")
    """
    targets = {
        attributes.CONVERSATION: conversation,
        attributes.CASE: case,
        attributes.FEEDBACK_RUN: run_id,
    }
    _export_feedback(agent, targets, success, comment)


def run_id() -> str | None:
    """Return the id of the current run, as the view `runs` has it, or None outside a run.

    Inside a sub-agent it is the sub-agent's run. It is also None until tracing is set up.

    Example:
        return {"reply": reply, "run_id": sl.run_id()}
    """
    scope = current_scope()
    return scope.run.run_id if scope else None


@contextmanager
def collect_run_ids() -> Iterator[list[str]]:
    """Collect the ids of the runs that begin in a `with` block, without those of sub-agents.

    Use it to learn the id of an attached agent's run. Read a stream inside the block, since its
    run may begin only then.

    Example:
        with sl.collect_run_ids() as run_ids:
            result = agent.invoke({"messages": messages})
        sl.feedback(agent="support", run_id=run_ids[0], success=is_right(result))
    """
    run_ids: list[str] = []
    outer = run_id_lists.get()
    run_id_lists.set((*outer, run_ids))
    try:
        yield run_ids
    finally:
        # A reset token would fail if the block spans a `yield`, and ends in another task.
        run_id_lists.set(outer)


@never_raises
def _export_feedback(
    agent: object, targets: Mapping[str, object], success: object, comment: object
) -> None:
    global _last_given_ns
    if _is_in_shadow():
        return
    succeeded = read_switch(success)
    if succeeded is None:
        warn_once("feedback(success=) takes True or False, so other feedback was left out.")
        return
    names = _names(None if agent is None else label_text(agent), targets)
    if names is None:
        return
    values: dict[str, object] = {**names, attributes.SUCCESS: succeeded}
    if comment is not None and settings.capture_content:
        values[attributes.FEEDBACK_COMMENT] = Snapshot(MAX_COMMENT_CHARS).text(comment)
    # A correction must be the later of the two, even on a clock that ticks slowly.
    _last_given_ns = given_ns = max(time.time_ns(), _last_given_ns + 1)
    export_unsampled(attributes.FEEDBACK_SPAN, values, given_ns)


def _names(agent: str | None, targets: Mapping[str, object]) -> dict[str, str] | None:
    """Return the attributes that name the agent and the target, or None if they cannot be told."""
    named = {name: label_text(value) for name, value in targets.items() if value is not None}
    scope = current_scope()
    run = scope and (scope.run if agent is None else scope.run.of_agent(agent))
    if run:
        agent = run.shared[attributes.AGENT_NAME]
        if not named:
            if not (run.run_id and run.span.get_span_context().trace_flags.sampled):
                return None
            named = {attributes.FEEDBACK_RUN: run.run_id}
    if not agent or len(named) != 1 or not all(named.values()):
        warn_once(
            "feedback() needs agent= and exactly one of conversation=, case= and run_id=, unless "
            "it is about the current run. Other feedback was left out."
        )
        return None
    # Export masks no run's id, since a pattern could damage it.
    if (given := named.get(attributes.FEEDBACK_RUN)) and not is_derived_id(given):
        named[attributes.FEEDBACK_RUN] = settings.masker.text(given)
    return {attributes.AGENT_NAME: agent, **named}


def _is_in_shadow() -> bool:
    """Return whether this is a shadow, or a service that is answering a shadow's request."""
    trace_id = f"{trace.get_current_span().get_span_context().trace_id:032x}"
    return current_interceptor() is not None or trace_id.startswith(attributes.SHADOW_TRACES)
