"""Put a judge's pending questions to it, a few at a time, and store each verdict."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from shadowloop.records.errors import InputError
from shadowloop.records.prices import cost_clause
from shadowloop.records.runs import Run
from shadowloop.rules.prices import PriceList
from shadowloop.server.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.server.candidates.budget import Budget, SharedBudget
from shadowloop.server.candidates.model_client import ModelAnswer, ModelClient, ServedModels
from shadowloop.server.config.candidates import JudgeModel
from shadowloop.server.facts.outcomes import NOT_SERVED, JudgeVerdict, utc_day
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse
from shadowloop.server.shadowing.experiments import table_digest
from shadowloop.server.shadowing.jobs import InFlight
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

_TRACES_AT_A_TIME = 64
_LONGEST_REASON = 300

Work = TypeVar("Work")


class JudgeWorker(ABC, Generic[Work]):
    """Making one raises `InputError` for a judge that cannot be run as configured.

    Args:
        judges: A configured judge under None, or default judges under their payers' names.
        identity: When this changes, `serve` takes it for a new judge.
        unsettled: The results that are tried again.
    """

    subject: ClassVar[str]  # what is judged, as `judge_charges` and the log name it
    _TITLE: ClassVar[str]
    _TABLE: ClassVar[tuple[str, ...]]  # where a configured judge stands in the agent's table
    _PENDING: ClassVar[tuple[str, str]]  # the query for pending work, and the table that it reads

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        agent: str,
        judges: Mapping[str | None, JudgeModel],
        identity: Sequence[str | bytes],
        unsettled: Collection[str] = (),
        served: ServedModels | None = None,
    ) -> None:
        config, prices = warehouse.config, PriceList(warehouse.config.prices)
        self.digest = table_digest(agent, config, *identity)
        self.charged_usd = 0.0
        self._is_estimate = False
        self.why_stalled: str | None = None
        """Why the provider is unavailable, if it was so for the newest question."""
        self._warehouse = warehouse
        self._agent = agent
        self._unsettled = list(unsettled)
        self._id = uuid.uuid4().hex[:12]
        self._clients: dict[str | None, ModelClient] = {}
        for payer, judge in judges.items():
            table = ("candidates", payer) if payer else self._TABLE
            budget = Budget(judge.budget_usd_per_day, config.budget_setting(agent, *table))
            try:
                client = ModelClient(
                    judge, prices, budget, waits_out_outages=True, served=served if payer else None
                )
            except InputError as error:
                raise InputError(f'{self._TITLE} of "{agent}": {error}') from None
            whose = ("candidate", agent, payer) if payer else ("judge", agent, self.subject)
            client.budget.purse = SharedBudget(warehouse.store, self._id, *whose)
            self._clients[payer] = client
        concurrency = max((judge.concurrency for judge in judges.values()), default=1)
        self._mask = masker_for(config.privacy).text
        self._in_flight = InFlight(committer, concurrency)
        self._results: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()

    @abstractmethod
    def watched(self, progress: AssemblyProgress) -> object:
        """What changes when there may be new work."""

    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def _load(self, pending: Sequence[Row]) -> Sequence[Work]: ...

    @abstractmethod
    async def _settle(self, work: Work) -> None: ...

    async def find(self, after_revision: int = 0, ended_after_us: int | None = None) -> list[Row]:
        """What wants a verdict, sampled or not, among what was written since `after_revision`."""
        agent, day = self._agent, utc_day(time.time_ns())
        name, table = self._PENDING

        payers = list(self._clients)

        def charged(connection: Connection, payer: str | None) -> float:
            whose = {"agent": agent, "worker": self._id, "day": day}
            if payer:
                return float(rows(connection, "charged", **whose, candidate=payer)[0]["usd"])
            return float(rows(connection, "judge_charged", **whose, subject=self.subject)[0]["usd"])

        def query(connection: Connection) -> tuple[list[Row], list[float]]:
            pending = rows(
                connection,
                name,
                agent=agent,
                unsettled=self._unsettled,
                after_revision=after_revision,
                ended_after_us=ended_after_us,
            )
            return pending, [charged(connection, payer) for payer in payers]

        tables = {"runs", table, *("charges" if payer else "judge_charges" for payer in payers)}
        pending, spent = await asyncio.to_thread(with_tables, self._warehouse, tables, query)
        for payer, usd in zip(payers, spent, strict=True):
            self._clients[payer].budget.others_spent(day, usd)
        return pending

    def choose(self, pending: list[Row]) -> list[Row]:
        return pending

    async def judge(self, pending: Sequence[Row]) -> None:
        """Returns when every verdict is durable, so that the next `find` gives none of these.

        It stops early if the provider is unavailable, and the rest stays pending.
        """
        by_trace: dict[str, list[Row]] = defaultdict(list)
        for row in pending:
            by_trace[row["trace_id"]].append(row)
        traces = list(by_trace.values())
        for first in range(0, len(traces), _TRACES_AT_A_TIME):
            some = [row for trace in traces[first : first + _TRACES_AT_A_TIME] for row in trace]
            try:
                loaded = await asyncio.to_thread(self._load, some)
            except Exception:
                await self._in_flight.finish()  # or the next try would ask these again
                raise
            for work in loaded:
                await self._in_flight.start(self._settle, work)
            if self.why_stalled:
                break
        await self._in_flight.finish()
        for client in self._clients.values():
            await client.budget.release()

    async def finish(self, wait_s: float) -> None:
        await self._in_flight.finish(wait_s)
        for client in self._clients.values():
            await client.budget.release()
            await client.close()

    def _is_deferred(self, answer: ModelAnswer) -> bool:
        """Return whether the provider was unavailable. Nothing is stored then."""
        self._is_estimate |= answer.is_estimate
        self.why_stalled = (
            self._fit_to_store(answer.text) if answer.result == "unavailable" else None
        )
        if self.why_stalled:
            self._count("unavailable", answer.charged_usd, self.why_stalled)
        return self.why_stalled is not None

    def _particulars(self, run: Run, answer: ModelAnswer) -> dict[str, Any]:
        return {
            "run_id": run.run_id,
            "worker": self._id,
            "started_ns": answer.started_ns,
            "charged_usd": answer.charged_usd,
        }

    def _fit_to_store(self, text: str) -> str:
        return " ".join(self._mask(text).split())[:_LONGEST_REASON]

    async def _record(self, run: Run, verdict: JudgeVerdict, *, was_tried: bool) -> None:
        # That the budget is still spent is no news, however often a command finds it so.
        if verdict.result != "over_budget" or verdict.charged_usd or not was_tried:
            await self._in_flight.store(verdict.as_fact(run.trace_id, run.conversation_id))
        failure = None if verdict.is_settled else verdict.reason
        self._count(verdict.result, verdict.charged_usd, failure)

    def _count(self, result: str, charged_usd: float, failure: str | None) -> None:
        self._results[result] += 1
        self.charged_usd += charged_usd
        if failure is not None:
            # An endpoint's messages can differ each time, and can quote the conversation, where no
            # erasure would reach it. So the log has only their start, and the verdict the rest.
            kind = failure.partition(":")[0]
            self._failures[kind] += 1
            if kind != NOT_SERVED and str(so_far := self._failures[kind]).rstrip("0") == "1":
                log.warning(
                    "%s: %s got no verdict from the judge (%d so far): %s",
                    *(self._agent, self.subject, so_far, kind),
                )

    @property
    def _cost(self) -> str:
        return cost_clause(self.charged_usd, is_estimate=self._is_estimate)
