"""The replies that a judge compares, and what its verdicts add to a shadow's pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shadowloop.assembly.pairs import Pair
from shadowloop.assembly.shadows import ByStep, Shadow
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import JudgeModel
from shadowloop.records.outcomes import Outcome, ReplyVerdict
from shadowloop.records.runs import Run, Step


@dataclass(frozen=True, slots=True)
class Replies:
    """What both sides told the user. `steps` are the reference's: one step, or a whole turn."""

    run: Run
    steps: Sequence[Step]
    outcome: Outcome
    theirs: str
    ours: str

    @property
    def id(self) -> str:
        """The steps stand for the user's message, since the assembler keeps no prompts."""
        step_ids = (step.step_id for step in self.steps)
        return derive_id(self.run.run_id, *step_ids, self.theirs, self.ours)


def replies_of(run: Run, outcomes: ByStep) -> Iterator[Replies]:
    """Of each step or turn that both sides ended with a reply."""
    by_id = {step.step_id: step for step in run.steps}
    for step_id, outcome in outcomes.items():
        if step_id == outcome.step_id:
            steps = [by_id[each] for each in outcome.step_ids if each in by_id]
            if (theirs := _last_words(steps)) and (ours := _reply(outcome)):
                yield Replies(run, steps, outcome, theirs, ours)


def _last_words(steps: Sequence[Step]) -> str:
    own = [step for step in steps if not step.in_tool] or steps
    decision = own[-1].decision if own else None
    return decision.text.strip() if decision and not decision.requests else ""


def _reply(outcome: Outcome) -> str:
    """A turn that ended at a call has only what the model said on the way, which is no reply."""
    is_cut_short = outcome.play and any(call.answer == "none" for call in outcome.play.calls)
    if outcome.result != "answered" or outcome.requests or is_cut_short:
        return ""
    return outcome.text.strip()


class Verdicts:
    """Those of one trace that count."""

    def __init__(self, stored: Iterable[ReplyVerdict], judge: JudgeModel) -> None:
        definition = judge.definition
        ranked = sorted(
            (each for each in stored if each.definition == definition),
            key=lambda each: each.precedence,
            reverse=True,
        )
        self._by_replies = {replies: each for each in ranked for replies in each.replies}
        self._by_key = {each.key: each for each in ranked if each.differs is not None}

    def on(self, replies: Replies) -> ReplyVerdict | None:
        return self._by_replies.get(replies.id)

    def cached(self, key: str) -> ReplyVerdict | None:
        return self._by_key.get(key)

    def differs(self, replies: Replies) -> bool | None:
        if replies.theirs == replies.ours:
            return False
        verdict = self.on(replies)
        return verdict.differs if verdict else None


def with_verdicts(shadow: Shadow, every: Sequence[Replies], verdicts: Verdicts) -> Shadow:
    mirroring = shadow.summary.shadow
    if mirroring and mirroring.pair:
        mirroring = replace(mirroring, pair=_judged(mirroring.pair, every, verdicts))
        return replace(shadow, summary=replace(shadow.summary, shadow=mirroring))

    by_step = {replies.steps[0].number: [replies] for replies in every}
    pairs = []
    for pair in shadow.pairs:
        pair = _judged(pair, by_step.get(pair.step or 0, ()), verdicts)
        if pair.reply_differs:
            difference = replace(pair.difference, kind="reply")
            pair = replace(pair, difference=difference, parts_at_step=pair.step)
        pairs.append(pair)
    return replace(shadow, pairs=tuple(pairs))


def _judged(pair: Pair, every: Sequence[Replies], verdicts: Verdicts) -> Pair:
    """One turn that differs settles it. For `same`, every turn must be known to be."""
    for differs in (True, None, False):
        if deciding := [each for each in every if verdicts.differs(each) is differs]:
            verdict = next(filter(None, map(verdicts.on, deciding)), None)
            return replace(
                pair,
                reply_differs=differs,
                judge_model=verdict.model if verdict else None,
                judge_reason=verdict.reason if verdict else None,
            )
    return pair
