"""Which runs each piece of feedback is about, and which piece sets each run's `success`.

Feedback has traces of its own, so it can come before its run or long after. A batch loads every
trace on both sides, calls `match_feedback`, and hands each trace its part of the result.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shadowloop.records.runs import Run
from shadowloop.server.facts.feedback import Feedback, FeedbackTarget, Level
from shadowloop.server.pipeline.trials import group_attempts

# Feedback is not about a turn that begins much later, as when a ticket or a chat is reopened.
_MAX_EARLY_NS = 24 * 3600 * 10**9
_WIDEST_FIRST: tuple[Level, ...] = ("case", "conversation", "run")


class RunIdentity(NamedTuple):
    """As much of a run as it takes to tell which feedback is about it."""

    run_id: str
    agent: str
    version: str | None
    trial: int | None
    case: str | None
    conversation_id: str | None
    conversation_key: str
    is_sub_agent: bool
    is_attempt: bool
    """False for an operator, a shadow, a replay, and an agent's call of itself."""
    starts_afresh: bool
    started_ns: int | None
    received_ns: int

    @property
    def time_ns(self) -> int:
        return self.started_ns or self.received_ns

    @property
    def targets(self) -> list[FeedbackTarget]:
        """The run, the case and the conversation by which feedback can name it.

        A run that is part of no conversation, such as a transcript, stands for one under its case.
        """
        case_id = self.case or self.conversation_id or self.run_id
        return [
            FeedbackTarget.of("run", self.agent, self.run_id),
            FeedbackTarget.of("conversation", self.agent, self.conversation_id or case_id),
            FeedbackTarget.of("case", self.agent, case_id),
        ]


class ReceivedFeedback(NamedTuple):
    """A piece of feedback, and when it first arrived."""

    feedback: Feedback
    received_ns: int

    @property
    def order(self) -> tuple[int, int, int, bool, str]:
        """The later one wins. A clock that is ahead cannot put feedback after its own arrival."""
        given = self.feedback
        at_ns = min(given.given_ns, self.received_ns)
        level = _WIDEST_FIRST.index(given.level)
        return at_ns, given.given_ns, level, given.success, given.comment or ""


class MatchedFeedback(NamedTuple):
    """A piece of feedback, and the runs that it is about. It sets the `success` of the last."""

    feedback: Feedback
    given_ns: int
    run_ids: tuple[str, ...]
    is_replaced: bool
    """Whether later feedback has taken its place."""


class FeedbackMatches(NamedTuple):
    """The `success` that feedback gives each run, and the feedback by the id of its trace."""

    success: dict[str, bool]
    by_trace: dict[str, list[MatchedFeedback]]


def identities(runs: Sequence[Run]) -> Iterator[RunIdentity]:
    """Yield the identity of each of a trace's runs. A parent must come before its sub-agents."""
    callers: dict[str | None, frozenset[str]] = {None: frozenset()}
    for run in runs:
        # An imported sub-agent's caller is in another trace, and is taken to be the same agent.
        above = callers.get(run.parent_run_id, frozenset({run.agent}))
        callers[run.run_id] = above | {run.agent}
        first_turn = next((step.turn for step in run.steps if step.turn is not None), None)
        if run.source != "replay":
            yield RunIdentity(
                run_id=run.run_id,
                agent=run.agent,
                version=run.version,
                trial=run.trial,
                case=run.case,
                conversation_id=run.conversation_id,
                conversation_key=run.conversation_key,
                is_sub_agent=run.parent_run_id is not None,
                is_attempt=run.source == "live" and run.agent not in above,
                starts_afresh=first_turn is not None and first_turn <= 1,
                started_ns=run.started_ns,
                received_ns=run.received_ns,
            )


def match_feedback(
    received: Mapping[FeedbackTarget, Sequence[ReceivedFeedback]], runs: Iterable[RunIdentity]
) -> FeedbackMatches:
    """Match feedback to runs. `runs` must have every run of each target, in whole conversations."""
    named: dict[FeedbackTarget, list[RunIdentity]] = defaultdict(list)
    for run in _with_inherited_cases(runs):
        for target in run.targets:
            if target in received and (run.is_attempt or target.level == "run"):
                named[target].append(run)
    matched = [
        match for target, pieces in received.items() for match in _match(pieces, named[target])
    ]
    result = FeedbackMatches({}, defaultdict(list))
    unmatched: set[FeedbackTarget] = set()
    for piece, run_ids in sorted(matched, key=lambda match: match[0].order, reverse=True):
        given, target = piece.feedback, piece.feedback.target
        if run_ids:
            # A label speaks for the turns before its own. On each, a long chat would count more.
            is_replaced = run_ids[-1] in result.success
            result.success.setdefault(run_ids[-1], given.success)
        else:
            is_replaced = target in unmatched
            unmatched.add(target)
        match = MatchedFeedback(given, piece.order[0], run_ids, is_replaced)
        result.by_trace[target.trace_id].append(match)
    return result


def _match(
    pieces: Sequence[ReceivedFeedback], runs: Sequence[RunIdentity]
) -> Iterable[tuple[ReceivedFeedback, tuple[str, ...]]]:
    """Return one target's feedback without repeats, each with the runs of one attempt.

    That is the last attempt to begin before the feedback was given, or else the first.
    """
    attempts = sorted(group_attempts(runs), key=lambda attempt: _began_ns(attempt[0]))
    starts = [_began_ns(attempt[0]) for attempt in attempts]
    distinct = {}
    for piece in sorted(pieces, key=lambda piece: piece.order):
        given = piece.feedback
        position = max(bisect_right(starts, given.given_ns) - 1, 0)
        run_ids = tuple(
            run.run_id
            for run in (attempts[position] if attempts else ())
            if given.level == "run" or (run.started_ns or 0) - piece.received_ns <= _MAX_EARLY_NS
        )
        distinct[run_ids, given.success, given.comment] = piece, run_ids
    return distinct.values()


def _began_ns(run: RunIdentity) -> int:
    return min(run.time_ns, run.received_ns)


def _with_inherited_cases(runs: Iterable[RunIdentity]) -> Iterator[RunIdentity]:
    """Yield the runs, each with the case that `evaluate_conversation` will give it."""
    conversations = defaultdict(list)
    for run in runs:
        if run.conversation_id is None or run.is_sub_agent:
            yield run
        else:
            conversations[run.agent, run.version, run.conversation_id].append(run)
    for turns in conversations.values():
        turns.sort(key=lambda run: (run.started_ns or 0, run.run_id))
        case = next((run.case for run in turns if run.case), None)
        for run in turns:
            case = run.case or case
            yield run._replace(case=case)
