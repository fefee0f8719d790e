"""`annotate`: what only the application knows about a run."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from shadowloop.records import attributes
from shadowloop.records.switches import read_switch
from shadowloop.sdk.boundary import guarded, warn_once
from shadowloop.sdk.decorators import warn_outside_run
from shadowloop.sdk.position import open_scope
from shadowloop.sdk.settings import settings
from shadowloop.sdk.snapshots import Snapshot

MAX_NAME = 1_000  # characters in an id or a label


def annotate(
    *,
    case: object = None,
    conversation: object = None,
    success: bool | None = None,
    trial: int | None = None,
    context: object = None,
    **labels: object,
) -> None:
    """Describe the current run. None leaves a value as it was.

    Give `conversation` before the first model call, so that the breaker sees the earlier turns.
    `context` is whatever else a candidate needs for this turn, such as the customer's id. It is
    recorded as JSON, and comes back as `Turn.context`.
    """
    _annotate(
        {attributes.CASE: case, attributes.CONVERSATION: conversation},
        success,
        trial,
        context,
        labels,
    )


@guarded
def _annotate(
    names: Mapping[str, object],
    success: object,
    trial: Any,
    context: object,
    labels: Mapping[str, object],
) -> None:
    scope = open_scope()
    if scope is None:
        warn_outside_run("annotate")
        return
    facts: dict[str, object] = dict(_as_text(names))
    if success is not None:
        succeeded = read_switch(success) if isinstance(success, str) else bool(success)
        if succeeded is None:
            warn_once("annotate(success=) takes True or False, so other text was left out.")
        else:
            facts[attributes.SUCCESS] = succeeded
    if trial is not None:
        facts[attributes.TRIAL] = int(trial)
    if context is not None and settings.capture_content:
        facts[attributes.CONTEXT] = Snapshot().json(context)
    scope.run.annotate(facts, _as_text(labels))


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {name: _text(value) for name, value in values.items() if value is not None}


def _text(value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    spelt_as_json = isinstance(value, (bool, dict, list))
    return Snapshot(MAX_NAME).text(value if spelt_as_json else str(value))
