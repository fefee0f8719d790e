"""Cases to rows of comparisons. Like making a trace's rows, this needs no store."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from shadowloop.assembly.deeds import Deeds
from shadowloop.assembly.rows import Rows
from shadowloop.assembly.trials import compare_case
from shadowloop.records.config import Config


class Filed(NamedTuple):
    """A run's deeds under its case. They stay encoded until they are compared."""

    case_key: str
    agent: str
    deeds: Deeds | str

    def encoded(self) -> "Filed":
        return self if isinstance(self.deeds, str) else self._replace(deeds=self.deeds.encode())

    def decoded(self) -> Deeds:
        return Deeds.decode(self.deeds) if isinstance(self.deeds, str) else self.deeds


class Case(NamedTuple):
    """Every run of one case, and the version that is their reference."""

    revision: int
    reference: str | None
    runs: list[Filed]


def compare_cases(cases: Iterable[Case], config: Config) -> dict[str, pa.Table]:
    rows = Rows()
    for revision, reference, runs in cases:
        rows.revision = revision
        deeds = [run.decoded() for run in runs]
        pairs = compare_case(deeds, reference, config.agent(runs[0].agent))
        if pairs:
            rows.add("index", case_key=runs[0].case_key)
        for pair in pairs:
            rows.add_pair(pair)
    return rows.as_arrow()
