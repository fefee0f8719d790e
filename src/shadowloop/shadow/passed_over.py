"""Count the runs that `serve` does not mirror to a candidate, and say why."""

import time
from collections import Counter
from typing import NamedTuple

from shadowloop.analytics.queries import Connection, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.words import counted
from shadowloop.shadow.pairings import NOT_LABELLED, NOT_SAMPLED, Pairing
from shadowloop.shadow.pending import pending_runs
from shadowloop.shadow.served import served_since_us

REASONS = {
    "earlier": "they came before it was added; `shadowloop shadow` mirrors them",
    "history": (
        "they were imported, or their sender's clock is over 26 hours behind; "
        "`shadowloop shadow` mirrors them"
    ),
    "incomplete": "some of their spans never came",
    "no_steps": "they have no model calls",
    "other_version": "they are of another version than the reference",
    "labels": NOT_LABELLED,
    "sample": NOT_SAMPLED,
}
"""The explanation of each reason, by the name that `/metrics` gives it."""

_TABLES = ("runs", "agents", "shadow_steps")
_QUIET_US = 600 * 10**6  # An incomplete run that was heard of since may still be going.


class Coverage(NamedTuple):
    pending_steps: int
    passed_over: Counter[str]
    """Runs, by their key in `REASONS`."""


def unmirrorable_runs(derived: Derived, pairing: Pairing) -> Counter[str]:
    """Return the runs that are passed over for another reason than `sample` or `only`."""
    since_us = served_since_us(derived, pairing.digest(derived.config))
    return with_tables(derived, _TABLES, lambda tables: _unmirrorable(tables, pairing, since_us))


def read_coverage(derived: Derived, pairing: Pairing) -> Coverage:
    """Return the steps that wait for a candidate, and the runs that are passed over."""
    since_us = served_since_us(derived, pairing.digest(derived.config))

    def read(tables: Connection) -> Coverage:
        pending, left_out = pending_runs(
            tables, pairing, unsettled=[], after_revision=0, ended_after_us=since_us
        )
        not_chosen = Counter(labels=left_out[NOT_LABELLED], sample=left_out[NOT_SAMPLED])
        return Coverage(
            sum(run["steps"] for run in pending),
            _unmirrorable(tables, pairing, since_us) + not_chosen,
        )

    return with_tables(derived, _TABLES, read)


def describe(pairing: Pairing, reason: str, runs: int) -> str:
    whose = f"{counted(runs, 'run')} of {pairing.agent}"
    return f"{whose} not mirrored to {pairing.title}: {REASONS[reason]}"


def _unmirrorable(tables: Connection, pairing: Pairing, since_us: int | None) -> Counter[str]:
    found = rows(
        tables,
        "passed_over",
        agent=pairing.agent,
        candidate=pairing.name,
        definition=pairing.candidate.definition,
        since_us=since_us,
        quiet_since_us=time.time_ns() // 1000 - _QUIET_US,
    )
    return Counter({row["reason"]: row["runs"] for row in found})
