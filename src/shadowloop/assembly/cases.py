"""Cases to rows of trials and comparisons. Like making a trace's rows, this needs no store."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from shadowloop.assembly.decisions import with_matched_columns
from shadowloop.assembly.references import case_columns
from shadowloop.assembly.rows import Rows
from shadowloop.assembly.run_summaries import RunSummary
from shadowloop.assembly.trial_pairs import CaseComparer
from shadowloop.assembly.trials import add_trial_rows, group_trials
from shadowloop.records.config import Config


class CaseEntry(NamedTuple):
    """A run's summary under its case. It stays encoded until it is needed."""

    case_key: str
    agent: str
    summary: RunSummary | str

    def encoded(self) -> "CaseEntry":
        return (
            self if isinstance(self.summary, str) else self._replace(summary=self.summary.encode())
        )

    def decoded(self) -> RunSummary:
        return RunSummary.decode(self.summary) if isinstance(self.summary, str) else self.summary


class Case(NamedTuple):
    """Every run of one case, and the version that is their reference."""

    revision: int
    reference: str | None
    runs: list[CaseEntry]


def compare_cases(cases: Iterable[Case], config: Config) -> dict[str, pa.Table]:
    rows = Rows()
    for revision, reference, runs in cases:
        rows.revision = revision
        agent = config.agent(runs[0].agent)
        stored = [run.decoded() for run in runs]
        summaries = [with_matched_columns(run, stored, agent) for run in stored]
        trials = group_trials(run for run in summaries if not run.shadow)
        rows.add("index", case_key=runs[0].case_key, **case_columns(trials))
        for trial in trials:
            add_trial_rows(rows, trial)
        if len(summaries) > 1 or summaries[0].pairs:
            CaseComparer(rows, summaries, agent).add_rows(trials, reference)
    return rows.as_arrow()
