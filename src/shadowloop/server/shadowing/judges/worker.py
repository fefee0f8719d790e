"""The base of both judges: it finds pending questions, asks them and stores the verdicts."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from shadowloop.records.errors import InputError
from shadowloop.records.prices import cost_clause
from shadowloop.records.runs import Run
from shadowloop.rules.prices import PriceList
from shadowloop.server.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.server.candidates.budget import Budget, SharedBudget
from shadowloop.server.candidates.model_client import ModelAnswer, ModelClient, ServedModels
from shadowloop.server.config.candidates import JudgeModel
from shadowloop.server.config.root import table_digest
from shadowloop.server.facts.outcomes import NOT_SERVED, JudgeVerdict, utc_day
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse
from shadowloop.server.shadowing.jobs import JobRunner
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

_TRACES_PER_BATCH = 64
_MAX_REASON_LENGTH = 300

Work = TypeVar("Work")


class JudgeWorker(ABC, Generic[Work]):
    """Base class for a judge model that works through one agent's pending questions.

    See `RunJudge` for an example. The constructor raises `InputError` for a judge that cannot be
    run as configured.

    Args:
        judges: A configured judge under None, or default judges under their payers' names.
        identity: When this changes, `serve` takes it for a new judge.
        retryable: The results that are tried again.
    """

    subject: ClassVar[str]
    """What is judged, as `judge_charges` and the log name it."""
    _TITLE: ClassVar[str]
    _TABLE: ClassVar[tuple[str, ...]]
    """Where a configured judge is in the agent's settings."""
    _PENDING: ClassVar[tuple[str, str]]
    """The name of the query for pending work, and the table that it reads."""

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        agent: str,
        judges: Mapping[str | None, JudgeModel],
        identity: Sequence[str | bytes],
        retryable: Collection[str] = (),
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
        self._retryable = list(retryable)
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
            key = ("candidate", agent, payer) if payer else ("judge", agent, self.subject)
            budget.shared = SharedBudget(warehouse.store, self._id, *key)
            self._clients[payer] = client
        concurrency = max((judge.concurrency for judge in judges.values()), default=1)
        self._mask = masker_for(config.privacy).text
        budgets = [client.budget for client in self._clients.values()]
        self._jobs = JobRunner(committer, concurrency, budgets)
        self._results: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()

    @abstractmethod
    def change_key(self, progress: AssemblyProgress) -> object:
        """Return a value that changes when there may be new work."""

    @abstractmethod
    def summary(self) -> str:
        """Return a line on the verdicts so far, and their cost."""

    @abstractmethod
    def _load(self, pending: Sequence[Row]) -> Sequence[Work]:
        """Read what the judge must be shown for these rows. It runs on a thread."""

    @abstractmethod
    async def _judge_one(self, work: Work) -> None:
        """Ask one question, and store the verdict with `_record`."""

    async def find(self, after_revision: int = 0, ended_after_us: int | None = None) -> list[Row]:
        """Return what needs a verdict, sampled or not, among the rows since `after_revision`."""
        agent, day = self._agent, utc_day(time.time_ns())
        name, table = self._PENDING

        payers = list(self._clients)

        def charged(connection: Connection, payer: str | None) -> float:
            key = {"agent": agent, "worker": self._id, "day": day}
            if payer:
                return float(rows(connection, "charged", **key, candidate=payer)[0]["usd"])
            return float(rows(connection, "judge_charged", **key, subject=self.subject)[0]["usd"])

        def query(connection: Connection) -> tuple[list[Row], list[float]]:
            pending = rows(
                connection,
                name,
                agent=agent,
                unsettled=self._retryable,
                after_revision=after_revision,
                ended_after_us=ended_after_us,
            )
            return pending, [charged(connection, payer) for payer in payers]

        tables = {"runs", table, *("charges" if payer else "judge_charges" for payer in payers)}
        pending, spent = await asyncio.to_thread(with_tables, self._warehouse, tables, query)
        for payer, usd in zip(payers, spent, strict=True):
            self._clients[payer].budget.set_spent_by_others(day, usd)
        return pending

    def choose(self, pending: list[Row]) -> list[Row]:
        """Return those of the pending rows that this judge takes."""
        return pending

    async def judge(self, pending: Sequence[Row]) -> None:
        """Judge these rows, and return when every verdict is durable.

        It stops early if the provider is unavailable, and the rest stays pending.
        """
        by_trace: dict[str, list[Row]] = defaultdict(list)
        for row in pending:
            by_trace[row["trace_id"]].append(row)
        traces = list(by_trace.values())
        for first in range(0, len(traces), _TRACES_PER_BATCH):
            batch = [row for trace in traces[first : first + _TRACES_PER_BATCH] for row in trace]
            try:
                loaded = await asyncio.to_thread(self._load, batch)
            except Exception:
                await self._jobs.finish()  # Otherwise the next try would ask these again.
                raise
            for work in loaded:
                await self._jobs.start(partial(self._judge_one, work))
            if self.why_stalled:
                break
        await self._jobs.finish()

    async def drain(self) -> None:
        """Return when every verdict in flight is durable."""
        await self._jobs.finish()

    async def finish(self, wait_s: float) -> None:
        """Wait at most `wait_s` for the calls in flight, and close the clients."""
        await self._jobs.finish(wait_s)
        for client in self._clients.values():
            await client.close()

    def _is_deferred(self, answer: ModelAnswer) -> bool:
        """Return whether the provider was unavailable. Nothing is stored then."""
        self._is_estimate |= answer.is_estimate
        self.why_stalled = (
            self._storable_text(answer.text) if answer.result == "unavailable" else None
        )
        if self.why_stalled:
            self._count("unavailable", answer.charged_usd, self.why_stalled)
        return self.why_stalled is not None

    def _verdict_fields(self, run: Run, answer: ModelAnswer) -> dict[str, Any]:
        return {
            "run_id": run.run_id,
            "worker": self._id,
            "started_ns": answer.started_ns,
            "charged_usd": answer.charged_usd,
            "is_estimate": answer.is_estimate,
        }

    def _storable_text(self, text: str) -> str:
        """Return the text masked, on one line, and cut to length."""
        return " ".join(self._mask(text).split())[:_MAX_REASON_LENGTH]

    async def _record(self, run: Run, verdict: JudgeVerdict, *, was_tried: bool) -> None:
        # A repeated refusal for lack of budget is not stored, or retries would fill the store.
        if verdict.result != "over_budget" or verdict.charged_usd or not was_tried:
            await self._jobs.store(verdict.as_fact(run.trace_id, run.conversation_id))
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
            if kind != NOT_SERVED and str(failures := self._failures[kind]).rstrip("0") == "1":
                log.warning(
                    "%s: %s got no verdict from the judge (%d so far): %s",
                    *(self._agent, self.subject, failures, kind),
                )

    @property
    def _cost(self) -> str:
        return cost_clause(self.charged_usd, is_estimate=self._is_estimate)
