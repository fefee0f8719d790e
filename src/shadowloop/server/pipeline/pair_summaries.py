"""The summary of a pair: a candidate beside the reference and its control, in one conversation.

The gate, the rollout page and the review queue read these rows and derive nothing else. A shadow's
summary is first made for each mirrored run, and those of a conversation are then merged.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any, TypedDict

from shadowloop.records.runs import Mode
from shadowloop.server.comparison.divergence import Score, any_of, merge_scores
from shadowloop.server.facts.reviews import ReviewVerdict
from shadowloop.server.pipeline.pairs import OpenDifference, PairComparison

# The verdict on a conversation is the first of these that any of its differences got.
_WORST_FIRST: tuple[ReviewVerdict, ...] = ("reference", "both_wrong", "candidate", "both_fine")


def _merged_by(merge: Callable[[list[Any]], Any], default: Any) -> Any:
    """Declare a field that is merged from the runs in which it is not None."""
    return field(default=default, metadata={"merge": merge})


def _joined(parts: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(chain(*parts))


def _union(parts: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted(set(chain(*parts))))


@dataclass(frozen=True, slots=True, kw_only=True)
class PairSummary:
    """One row of `pair_summaries`.

    Shares are 0 or 1 for a shadow, and the mean over its trials for a recorded version.
    """

    reference: str | None
    candidate: str | None
    mode: Mode
    definition: str | None = None
    control_definition: str | None = None
    candidate_run_ids: tuple[str, ...] = _merged_by(_joined, ())
    """The runs that name the first draw's rows in `comparisons`."""
    further_run_ids: tuple[str, ...] = ()
    """Those that name the rows of the candidate's further trials."""
    control_run_ids: tuple[str, ...] = _merged_by(_joined, ())

    # How much of the conversation has been compared.
    runs: float = _merged_by(sum, 1.0)
    due_steps: int = _merged_by(sum, 0)
    judged_steps: int = _merged_by(sum, 0)
    pending_steps: int = _merged_by(sum, 0)
    deferred_steps: int = _merged_by(sum, 0)
    left_out: tuple[str, ...] = _merged_by(_joined, ())
    """What the candidate's requests lacked of the reference's, each once for each step."""
    hides_a_write: bool = _merged_by(any, False)
    """The reference wrote in a step that was due and not judged."""
    first_shadow_ns: int | None = _merged_by(min, None)
    last_shadow_ns: int | None = _merged_by(max, None)
    is_live: bool = _merged_by(any, False)
    """It mirrors traffic that arrived as spans, so it can go stale."""
    awaits_control: bool = _merged_by(any, False)
    has_control: bool = _merged_by(all, False)
    """The control answered every step or turn that the candidate did."""
    control_problem: str | None = _merged_by(min, None)
    asked_questions: int = _merged_by(sum, 0)
    unasked_questions: int = _merged_by(sum, 0)

    # What the sides did, and how they differed.
    decisions: int = _merged_by(sum, 0)
    replies: int = _merged_by(sum, 0)
    wrote: float = _merged_by(any_of, 0.0)
    """The chance that some side writes, given one draw of each. More draws do not raise it."""
    has_other_aside: bool = _merged_by(any, False)
    """It said something of its own in a step that calls a tool. That is not compared."""
    tools: tuple[str, ...] = _merged_by(_union, ())
    scores: tuple[Score, ...] = _merged_by(lambda parts: merge_scores(chain(*parts)), ())
    differences: tuple[OpenDifference, ...] = _merged_by(_joined, ())
    control_differences: tuple[OpenDifference, ...] = _merged_by(_joined, ())

    # The safety limits.
    success: float | None = None
    reference_success: float | None = None
    failed: float = _merged_by(max, 0.0)
    reference_failed: float = _merged_by(max, 0.0)
    tripped: float | None = _merged_by(max, None)
    reference_tripped: float | None = _merged_by(max, None)
    broke_assertion: float = _merged_by(max, 0.0)
    control_broke_assertion: float | None = _merged_by(max, None)
    reference_assertions: tuple[str, ...] = _merged_by(_union, ())
    assertions: tuple[str, ...] = _merged_by(_joined, ())
    """The assertions that the candidate broke, each once for each run."""
    findings: tuple[str, ...] = _merged_by(_joined, ())
    """The same for its trips and blocked side effects."""
    blocked_runs: int = _merged_by(sum, 0)
    cost_usd: float | None = _merged_by(sum, None)
    reference_cost_usd: float | None = _merged_by(sum, None)
    model_s: float | None = _merged_by(sum, None)
    reference_model_s: float | None = _merged_by(sum, None)
    """The control's time, in the steps that it answered."""
    timed_steps: float = _merged_by(sum, 0.0)

    # Judged assertions. `judged.py` says what the baseline is.
    sample_key: str | None = _merged_by(min, None)
    """What decides whether it is in the judge's sample. None if there is nothing to judge."""
    awaited_verdicts: tuple[str, ...] = _merged_by(_union, ())
    """The labels of the runs in which a side has not been put to the judge."""
    has_verdicts: bool | None = _merged_by(all, None)
    has_failed_verdict: bool = _merged_by(any, False)
    judged_rules: tuple[str, ...] = _merged_by(_union, ())
    baseline_judged_rules: tuple[str, ...] = _merged_by(_union, ())

    def without_control(self) -> "PairSummary":
        """Return the summary as it would be if the control had not answered."""
        return replace(
            self,
            control_definition=None,
            control_run_ids=(),
            awaits_control=self.judged_steps > 0,
            has_control=not self.judged_steps,
            control_problem=None,
            scores=tuple(score.without_control() for score in self.scores if score.is_open),
            control_differences=(),
            control_broke_assertion=None,
        )

    def columns(self) -> dict[str, Any]:
        """Return its columns in `pair_summaries`."""
        columns = {name: getattr(self, name) for name in self.__slots__}
        differences, of_control = columns.pop("differences"), columns.pop("control_differences")
        reviews = [difference.review for difference in differences if difference.review]
        preferences = [*chain(*(difference.preferences for difference in differences))]
        worse, better = preferences.count("reference"), preferences.count("candidate")
        has_preference = worse or better or "equal" in preferences
        return columns | {
            "scores": [_score_columns(score) for score in self.scores],
            "can_be_reviewed": bool(differences),
            "review": _review_of(differences),
            "reviewed_ns": max((review.reviewed_ns for review in reviews), default=None),
            "is_blind": bool(reviews) and all(review.is_blind for review in reviews),
            "judged_loss": (worse > better) - (worse < better) if has_preference else None,
            "control_can_be_reviewed": bool(of_control),
            "control_review": _review_of(of_control),
        }


_MERGES = {
    declared.name: declared.metadata["merge"]
    for declared in dataclasses.fields(PairSummary)
    if declared.metadata
}


def merge_summaries(of_runs: Sequence[PairSummary]) -> PairSummary:
    """Merge the summaries of a conversation's runs, each field in the way that it declares."""
    if len(of_runs) == 1:
        return of_runs[0]
    merged: dict[str, Any] = {}
    for name, merge in _MERGES.items():
        known = [value for summary in of_runs if (value := getattr(summary, name)) is not None]
        merged[name] = merge(known) if known else None
    return replace(of_runs[0], **merged)


class DecisionFields(TypedDict):
    """The fields of a `PairSummary` that say what was decided."""

    decisions: int
    replies: int
    wrote: float
    tools: tuple[str, ...]
    asked_questions: int
    unasked_questions: int


def decision_fields(
    candidate: Sequence[PairComparison], control: Sequence[PairComparison]
) -> DecisionFields:
    """Return what was decided in these steps, turns or trials."""
    both = (*candidate, *control)
    recorded = [part.decisions.reference for part in candidate]
    draws = [draw for part in both for draw in part.decisions.draws]
    write_shares = [fmean(bool(draw.writes) for draw in part.decisions.draws) for part in both]
    answers = [answer for part in both for answer in (*part.answers, *part.quality)]
    return {
        "decisions": len(candidate),
        "replies": sum(part.has_replies for part in candidate),
        "wrote": any_of([*write_shares, *(bool(decision.writes) for decision in recorded)]),
        "tools": tuple(sorted({call.tool for side in (*recorded, *draws) for call in side.calls})),
        "asked_questions": sum(answer is not None for answer in answers),
        "unasked_questions": answers.count(None),
    }


def _review_of(differences: Sequence[OpenDifference]) -> ReviewVerdict | None:
    """Return the worst verdict on a conversation, once all its differences are reviewed."""
    verdicts = {difference.review and difference.review.verdict for difference in differences}
    if None in verdicts:
        return None
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), None)


def _score_columns(score: Score) -> dict[str, Any]:
    return {
        **score.aspect._asdict(),
        **score.anywhere._asdict(),
        **{f"{name}_total": total for name, total in score.total._asdict().items()},
        "is_open": score.is_open,
        "differs": score.differs,
        "control_differs": score.control_differs,
    }
