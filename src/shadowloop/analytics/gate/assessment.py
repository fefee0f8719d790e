"""What a candidate's evidence shows at one moment: its tests, its counts and its review queue."""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce

import numpy as np

from shadowloop.analytics.gate.conversations import Flags, Indices
from shadowloop.analytics.gate.evidence import GateEvidence
from shadowloop.analytics.gate.limits import LimitTest, limit_tests
from shadowloop.analytics.gate.measures import WRITES, Measures
from shadowloop.analytics.gate.results import Counts, ReviewCounts, Success
from shadowloop.analytics.gate.reviews import Reviews
from shadowloop.records.gate_limits import GateLimits
from shadowloop.rules.arguments import matches
from shadowloop.rules.decisions import PROSE, REPLIES, UNJUDGED, Aspect

_EXCUSED = ("candidate", "both_fine")


class Assessment:
    """Everything that the verdict rests on, worked out when it is first needed."""

    def __init__(self, evidence: GateEvidence, limits: GateLimits, now_s: float) -> None:
        self.evidence = evidence
        self.limits = limits
        self.now_s = now_s
        self.settled = evidence.conversations.first(evidence.count_settled(limits, now_s))
        self.measures = Measures(evidence, self.settled, limits)
        self.reviews = Reviews(self.settled, limits)

    @cached_property
    def tests(self) -> list[LimitTest]:
        return limit_tests(self.measures, self.settled, self.reviews, self.limits.alpha)

    @cached_property
    def new_write_tools(self) -> dict[str, Flags]:
        """Each write tool that only the candidate uses, with the conversations in which it does.

        A review excuses a conversation, and so does succeeding where the reference failed. This
        needs no statistics, so conversations that have not settled count too.
        """
        rows = self.evidence.conversations
        is_excused = rows.has_text("review", *_EXCUSED)
        found = {}
        for aspect in rows.aspects:
            tool = aspect.tool
            is_known = tool in self.evidence.reference_write_tools
            if aspect != Aspect("extra_writes", tool) or not tool or is_known:
                continue
            scores = rows.scores(aspect)
            # A reviewer sees only the first draw.
            unexcused = (scores.candidate_low > 0) & ~(is_excused & (scores.differs == 1))
            unexcused &= rows.success_loss != -1
            is_allowed = scores.control_low.any() or matches(tool, self.limits.new_write_tools)
            if unexcused.any() and not is_allowed:
                found[tool] = unexcused
        return found

    @cached_property
    def counts(self) -> Counts:
        rows, evidence = self.settled, self.evidence
        compared = rows.is_compared
        is_unknown = [
            np.isnan(rows.scores(Aspect(name)).differs) & compared
            for name in (REPLIES, PROSE, UNJUDGED)
        ]
        is_open = evidence.is_open(self.limits, self.now_s)[: len(rows)]
        lacks_control = compared & ~rows.has_control
        return Counts(
            settled=len(rows),
            waiting=len(evidence.conversations) - len(rows) + len(evidence.unshadowed_began_s),
            overdue=int(is_open.sum()),
            compared=int(compared.sum()),
            evidence=int(np.ceil(self._count_evidence() - 1e-6)),
            forgiven=int(self.is_forgiven.sum()),
            unjudged_replies=int((is_unknown[0] | is_unknown[1]).sum()),
            unjudged_share=_share((np.any(is_unknown, axis=0) | ~compared).sum(), len(rows)),
            coverage=self._coverage(),
            failed_controls=(
                _share(lacks_control.sum(), compared.sum()) if evidence.has_control else None
            ),
        )

    @property
    def is_forgiven(self) -> Flags:
        """The conversations that differ, and in which the candidate succeeded more often."""
        rows = self.settled
        return self.measures.has_outcomes & (rows.success_loss < 0) & rows.flags("can_be_reviewed")

    @cached_property
    def review_counts(self) -> ReviewCounts:
        rows, reviews = self.settled, self.reviews
        reviewed = self._is_reviewable & reviews.is_reviewed
        # Where the judge left no difference, it found the two sides to be the same.
        differs = np.any([rows.scores(Aspect(test.name)).differs != 0 for test in self.tests], 0)
        opinion = np.where(differs, reviews.judged_loss, 0)
        judged = reviewed & ~np.isnan(opinion)
        of_control = rows.flags("control_can_be_reviewed") & rows.has_control
        control_excused = of_control & rows.has_text("control_review", *_EXCUSED)
        control_stands = of_control & rows.has_text("control_review", "reference", "both_wrong")
        return ReviewCounts(
            reviewable=int(self._is_reviewable.sum()),
            reviewed=int(reviewed.sum()),
            excused=int((reviewed & rows.has_text("review", *_EXCUSED)).sum()),
            control_reviewable=int(of_control.sum()),
            control_reviewed=int((control_excused | control_stands).sum()),
            control_excused=int(control_excused.sum()),
            blind=int((reviewed & rows.flags("is_blind")).sum()),
            judged=int(judged.sum()),
            judge_agreed=int((judged & (opinion == reviews.at_best)).sum()),
        )

    @property
    def success(self) -> Success | None:
        rows = self.settled
        known = rows.is_compared & ~np.isnan(rows.success_loss)
        if not known.any():
            return None
        return Success(
            conversations=int(known.sum()),
            candidate=float(rows["success"][known].mean()),
            reference=float(rows["reference_success"][known].mean()),
        )

    @cached_property
    def review_queue(self) -> tuple[Indices, Indices]:
        """The conversations that wait for a review, the most useful first, and the rank of
        each conversation's group. Within a group the order is random, as a sample needs it.
        """
        rows = self.evidence.conversations
        groups = [
            np.pad(group, (0, len(rows) - len(group))) for group in self._groups_by_usefulness()
        ]
        ranks = np.argmax([*groups, np.ones(len(rows), np.bool_)], axis=0)
        has_outcomes = ~np.isnan(rows.success_loss) & (self.limits.max_success_loss is not None)
        is_waiting = rows.flags("can_be_reviewed") & (~has_outcomes | groups[0])
        is_waiting &= ~rows.has_text("review", *_EXCUSED, "reference", "both_wrong")
        waiting = np.flatnonzero(is_waiting)
        return waiting[np.lexsort((rows["shuffled"][waiting], ranks[waiting]))], ranks

    def _groups_by_usefulness(self) -> Iterator[Flags]:
        """A few reviews settle a suspect write. Then come the limits that are broken or open."""
        nothing = np.zeros(len(self.settled), np.bool_)

        def first_of_subgroups(*, writes: bool) -> Flags:
            found = nothing.copy()
            for test in self.tests:
                qualities = (subgroup.quality for subgroup in test.subgroups)
                for quality in filter(None, qualities) if (test.name in WRITES) == writes else ():
                    found[quality.first_to_review] = True
            return found

        def open_in(tests: Iterable[LimitTest]) -> Flags:
            is_open = (test.quality.is_open for test in tests if test.quality)
            return reduce(np.logical_or, is_open, nothing)

        everywhere = np.zeros(len(self.evidence.conversations), np.bool_)
        yield reduce(np.logical_or, self.new_write_tools.values(), everywhere)
        yield first_of_subgroups(writes=True)
        yield open_in(test for test in self.tests if test.status == "broken")
        yield open_in(test for test in self.tests if not test.is_met_overall)
        yield first_of_subgroups(writes=False)
        yield open_in(test for test in self.tests if test.status != "met")
        yield ~nothing

    @property
    def _is_reviewable(self) -> Flags:
        rows = self.settled
        return rows.is_compared & rows.flags("can_be_reviewed") & ~self.measures.has_outcomes

    def _count_evidence(self) -> float:
        rows = self.settled
        kinds = {
            "writes": rows["wrote"],
            "calls": rows.flags("called"),
            "replies": rows.flags("replies"),
        }
        counts = {kind: float(has_it[rows.is_compared].sum()) for kind, has_it in kinds.items()}
        chosen = self.limits.evidence
        return counts[chosen] if chosen else next(filter(None, counts.values()), 0.0)

    def _coverage(self) -> float | None:
        """Few steps write, so nearly all can be judged while those that matter are missing."""
        rows = self.settled
        of_steps = _share(rows["judged_steps"].sum(), rows["due_steps"].sum())
        hidden = rows.flags("hides_a_write")
        hidden_share = _share(hidden.sum(), (hidden | rows.flags("wrote")).sum()) or 0.0
        return None if of_steps is None else min(of_steps, 1 - hidden_share)


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
