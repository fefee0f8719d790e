"""Make counters of the store's totals, which fall when a run is reassembled or judged anew.

Prometheus takes any fall for a restart from zero, and so counts the whole value again.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson
from pydantic import TypeAdapter

from shadowloop.collector.metrics.families import Series
from shadowloop.collector.metrics.names import Admitted, Name
from shadowloop.records.errors import DamageError
from shadowloop.store.folder import Store
from shadowloop.store.notes import read_note, write_note

log = logging.getLogger(__name__)

_NOTE = "metrics/counters.json"
_ROUNDING = 9  # digits: a sum of floats differs with the order of its terms


class Count(NamedTuple):
    """The counter shows `highest + offset`, where `highest` is the most that the total has been."""

    highest: float = 0.0
    offset: float = 0.0

    @property
    def shown(self) -> float:
        return round(self.highest + self.offset, _ROUNDING)


Counts = Mapping[Series, Count]


@dataclass(frozen=True)
class Ledger:
    """`tables` names the build of the tables that was read, and `until_us` its newest run."""

    tables: str | None = None
    until_us: int = 0
    admitted: Admitted = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)


def advanced(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """A total that fell holds its counter still until it has made up the fall."""
    after = dict(counts)
    for series, total in totals.items():
        highest, offset = after.get(series, Count())
        after[series] = Count(max(highest, round(total, _ROUNDING)), offset)
    return after


def rebased(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """The same counters, where `totals` are those of the same runs under another judgement."""
    after = {}
    for series in {*counts, *totals}:
        total = round(totals.get(series, 0), _ROUNDING)
        after[series] = Count(total, counts.get(series, Count()).shown - total)
    return after


_FORMAT = TypeAdapter(tuple[str | None, int, list[tuple[Name, int]], list[tuple[Series, Count]]])


def load_ledger(store: Store) -> Ledger:
    try:
        note = read_note(store.shelf, _NOTE, _FORMAT.validate_json)
    except DamageError:
        path = f"{store.place}/{_NOTE}"
        log.warning("%s is damaged, so the counters start again from the store's totals", path)
        return Ledger()
    if note is None:
        return Ledger()
    tables, until_us, admitted, counts = note
    return Ledger(tables, until_us, dict(admitted), dict(counts))


def save_ledger(store: Store, ledger: Ledger) -> None:
    parts = ledger.tables, ledger.until_us, [*ledger.admitted.items()], [*ledger.counts.items()]
    write_note(store.shelf, _NOTE, orjson.dumps(parts, default=list))
