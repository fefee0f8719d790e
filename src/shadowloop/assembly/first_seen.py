"""Keep each agent's first version beyond its runs, so that a rebuild finds the same reference."""

from typing import Any

import orjson

from shadowloop.assembly.derived import Derived
from shadowloop.records.ids import derive_id
from shadowloop.store.erased import REMOVALS
from shadowloop.store.notes import read_note, write_note


def keep_first_seen(derived: Derived) -> None:
    """For the holder of the lock on removals, before any fact goes."""
    first_seen = derived.segments.state().get("first_seen")
    if first_seen and first_seen != first_state(derived).get("first_seen"):
        write_note(derived.store.shelf, _note(derived), orjson.dumps({"first_seen": first_seen}))


def first_state(derived: Derived) -> dict[str, Any]:
    """What new tables begin with."""
    advice = "Delete it, and name each agent's reference in the configuration."
    return read_note(derived.store.shelf, _note(derived), orjson.loads, advice) or {}


def _note(derived: Derived) -> str:
    """Other attributes give other agents and versions."""
    chosen = derived.config.attributes
    return f"{REMOVALS}/first-seen-{derive_id(chosen.agent or '', chosen.version or '')}.json"
