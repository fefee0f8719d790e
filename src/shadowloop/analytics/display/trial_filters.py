"""Which trials are behind a figure, as parameters of a replay's list of trials."""

from collections.abc import Mapping

from shadowloop.analytics.scores.measures import INPUT_CHANGES
from shadowloop.analytics.scores.scoreboard import CandidateScores

Filters = Mapping[str, object]

# Every other score is of the clean trials.
_KINDS: Mapping[str, tuple[str, ...]] = {
    "total": (),
    "robustness": INPUT_CHANGES,
    **{kind: (kind,) for kind in INPUT_CHANGES},
    **dict.fromkeys(("tolerance", "graceful_degradation", "recovery"), ("faults",)),
    "long_sessions": ("long",),
    **dict.fromkeys(("load", "isolation", "slowdown"), ("load",)),
}


def of_candidate(scored: CandidateScores, /, **more: object) -> Filters:
    return {"candidate": scored.candidate, "split": scored.split, **more}


def of_score(scored: CandidateScores, name: str) -> Filters:
    return of_candidate(scored, kind=_KINDS.get(name, ("clean",)))
