"""What step mode and run mode share: budgets, masking, repeated draws and outcomes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from shadowloop.records.runs import Effect, Run
from shadowloop.rules.comparison.calls import comparable, compare
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import Outcome, Result
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.shadowing.experiments import Experiment

StepKind = Literal["wrote", "read", "replied"]
"""What the reference did in a step or a turn."""

_MIN_DIFFERENCES = 2
_MIN_SHARE_THAT_DIFFERS = 0.03
# Under noise, draws disagree with each other about three times as often as they all make the same
# departure from the reference. These leave a wide margin before a model is taken as deterministic.
_MIN_REPEATED_DIFFERENCES = 4
_REPEATED_DIFFERENCES_PER_DISAGREEMENT = 8
Calls = Sequence[tuple[str, str | None]]  # Each is a tool's name and its arguments.


@dataclass
class _DrawCounts:
    steps: int = 0
    differences: int = 0
    repeated_differences: int = 0
    disagreements: int = 0


class DrawPolicy:
    """Chooses how many independent answers to draw, from earlier steps of the same kind.

    Sampling noise makes an equal model differ from the reference now and then. More draws average
    that noise away, but each costs a call, so they go only to the kinds of step that show it.

    Call `draws` before asking about a step, and `observe` afterwards. Choosing by the step's own
    first answer would bias the mean of its draws.
    """

    def __init__(self, max_draws: int) -> None:
        self._max_draws = max_draws
        self._counts: dict[StepKind, _DrawCounts] = defaultdict(_DrawCounts)

    def draws(self, kind: StepKind) -> int:
        """Return how many answers to draw for the next step of this kind."""
        counts = self._counts[kind]
        often_differs = (
            counts.differences >= _MIN_DIFFERENCES
            and counts.differences > _MIN_SHARE_THAT_DIFFERS * counts.steps
        )
        is_deterministic = counts.repeated_differences >= (
            _MIN_REPEATED_DIFFERENCES
            + _REPEATED_DIFFERENCES_PER_DISAGREEMENT * counts.disagreements
        )
        return self._max_draws if often_differs and not is_deterministic else 1

    def observe(self, kind: StepKind, *, differs: bool, draws_agree: bool | None) -> None:
        """Record a step that was answered.

        Args:
            differs: Whether the first draw's tool calls differ firmly from the reference's.
            draws_agree: Whether all draws made the same calls, or None if there was only one.
        """
        counts = self._counts[kind]
        counts.steps += 1
        counts.differences += differs
        counts.repeated_differences += differs and draws_agree is True
        counts.disagreements += draws_agree is False


class MirrorPart(Protocol):
    """The unit that is mirrored: a step, or a turn, which has the id of its first step."""

    @property
    def step_id(self) -> str: ...


P = TypeVar("P", bound=MirrorPart)


class Mirror(ABC, Generic[P]):
    """Base class for asking a candidate about a recorded step or turn.

    See `StepMirror` for an example. The constructor raises `InputError` for a candidate that cannot
    be run as configured.
    """

    def __init__(self, experiment: Experiment, config: Config) -> None:
        self.worker = uuid.uuid4().hex[:12]
        self.budgets = {
            name: Budget(payer.budget_usd_per_day, experiment.budget_setting(name, config))
            for name, payer in experiment.payers.items()
        }
        self._config = config
        self._agent = config.agent(experiment.agent)
        self._experiment = experiment
        self._candidate = experiment.candidate
        self._definition = experiment.candidate.definition
        self._draws = DrawPolicy(experiment.draws)
        # An answer is masked as the reference's was, or equal calls would differ.
        self._mask = masker_for(config.privacy).text

    @abstractmethod
    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[P]:
        """Return the steps or turns of a run."""

    @abstractmethod
    async def prepare(self) -> None:
        """Start what the candidate needs."""

    @abstractmethod
    async def close(self) -> None:
        """Stop what was started."""

    def may_have_control(self, part: P) -> bool:
        """Return whether a control is expected to answer this part."""
        return (
            self._experiment.is_control
            or self._agent.control_for(self._experiment.name) is not None
        )

    async def mirror(self, run: Run, part: P, *, has_control: bool) -> Outcome:
        """Return the candidate's outcome, with extra draws if they help. That needs a control."""
        kind, reference_calls = self._reference_calls(run, part)
        draws = self._draws.draws(kind) if has_control else 1
        for payer in self._payers(run, part):
            first = await self._draw(run, part, payer)
            if first.result != "over_budget" or first.charged_usd:
                break
        drawn = [first]
        while len(drawn) < draws and _is_a_draw(drawn[-1]):
            drawn.append(await self._draw(run, part, payer))

        answers = [self._calls(run, draw) for draw in drawn if draw.result == "answered"]
        if has_control and first.result == "answered":
            candidate_calls, *others = answers
            agree = (
                not any(self._differ(candidate_calls, other) for other in others)
                if others
                else None
            )
            self._draws.observe(
                kind, differs=self._differ(reference_calls, candidate_calls), draws_agree=agree
            )
        totals = {
            "redraws": tuple(filter(_is_a_draw, drawn[1:])),
            "charged_usd": sum(draw.charged_usd for draw in drawn),
            "is_estimate": any(draw.is_estimate for draw in drawn),
            "payer": payer if self._experiment.is_default else None,
        }
        return first.model_copy(update=totals)

    @abstractmethod
    async def _mirror(self, run: Run, part: P, payer: str) -> Outcome:
        """Ask the candidate once, at the expense of this payer's budget."""

    @abstractmethod
    def _reference_calls(self, run: Run, part: P) -> tuple[StepKind, Calls]:
        """Return what the reference did, and its calls that are compared in this mode."""

    @abstractmethod
    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        """Return the calls of an answer that are compared in this mode."""

    def _payers(self, run: Run, part: P) -> Sequence[str]:
        """Return the budgets to try, in order. There is at least one."""
        return [self._experiment.name]

    async def _draw(self, run: Run, part: P, payer: str) -> Outcome:
        try:
            return await self._mirror(run, part, payer)
        except Exception as error:  # noqa: BLE001 (a step with no outcome would be lost in silence)
            cause = ascii(error)[:200]
            return self._outcome(run, part, "skipped", f"the request could not be made: {cause}")

    def _differ(self, *sides: Calls) -> bool:
        one, other = ([comparable(*call, self._agent) for call in side] for side in sides)
        return compare(one, other, self._agent).kind != "same"

    def _over_budget(self, run: Run, part: P, payer: str, **details: Any) -> Outcome:
        budget = self.budgets[payer].limit_usd
        reason = f"the step could cost more than is left of the budget of ${budget:g} a day"
        return self._outcome(run, part, "over_budget", reason, **details)

    def _outcome(
        self, run: Run, part: P, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        now_ns = time.time_ns()
        return Outcome(
            run_id=run.run_id,
            step_id=part.step_id,
            candidate=self._experiment.name,
            definition=self._definition,
            worker=self.worker,
            result=result,
            reason=reason and self._mask(reason),
            **{"started_ns": now_ns, "ended_ns": now_ns, **details},
        )


def step_kind(effects: Collection[Effect]) -> StepKind:
    """Return the kind of a step or turn whose calls have these effects. A handoff is a write."""
    if not effects:
        return "replied"
    return "read" if set(effects) == {"read"} else "wrote"


def _is_a_draw(outcome: Outcome) -> bool:
    """Return whether the outcome shows what the candidate chose.

    That includes a turn that was skipped part of the way, at a read that was not recorded.
    """
    was_played = outcome.play is not None and bool(outcome.play.steps or outcome.play.calls)
    return outcome.is_judged or (was_played and not outcome.is_deferred)
