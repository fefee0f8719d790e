"""What mirroring a step and a turn share: a budget, masks, and an outcome whatever happens."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.config import Config
from shadowloop.records.outcomes import Outcome, Result
from shadowloop.records.runs import Run
from shadowloop.shadow.budget import Budget
from shadowloop.shadow.pairings import Pairing


class Part(Protocol):
    """A step, or a turn, which goes by its first step."""

    @property
    def step_id(self) -> str: ...


P = TypeVar("P", bound=Part)


class Mirror(ABC, Generic[P]):
    """Making one raises `InputError` for a candidate that cannot be run as configured."""

    def __init__(self, pairing: Pairing, config: Config) -> None:
        self.worker = uuid.uuid4().hex[:12]
        self.budget = Budget(pairing.candidate.budget_usd_per_day)
        self._config = config
        self._name = pairing.name
        self._candidate = pairing.candidate
        self._definition = pairing.candidate.definition
        # An answer is masked as the reference's was, or equal calls would differ.
        self._mask = masker_for(config.privacy).text

    @abstractmethod
    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[P]: ...

    @abstractmethod
    async def prepare(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def mirror(self, run: Run, part: P) -> Outcome:
        try:
            return await self._mirror(run, part)
        except Exception as error:  # noqa: BLE001 (a step with no outcome would be lost in silence)
            cause = ascii(error)[:200]
            return self._outcome(run, part, "skipped", f"the request could not be made: {cause}")

    @abstractmethod
    async def _mirror(self, run: Run, part: P) -> Outcome: ...

    async def _within_budget(
        self, run: Run, part: P, likely_usd: float, ask: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        if outcome := await self.budget.spend(likely_usd, ask):
            return outcome
        budget = self._candidate.budget_usd_per_day
        reason = f"the step could cost more than is left of the budget of ${budget:g} a day"
        return self._outcome(run, part, "over_budget", reason)

    def _outcome(
        self, run: Run, part: P, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        now_ns = time.time_ns()
        return Outcome(
            run_id=run.run_id,
            step_id=part.step_id,
            candidate=self._name,
            definition=self._definition,
            worker=self.worker,
            result=result,
            reason=reason and self._mask(reason),
            **{"started_ns": now_ns, "ended_ns": now_ns, **details},
        )
