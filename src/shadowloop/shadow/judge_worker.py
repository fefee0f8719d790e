"""Put a judge's pending questions to it, a few at a time, and store each verdict."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from shadowloop.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.assembly.derived import Derived, Progress
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.records.judges import JudgeModel
from shadowloop.records.outcomes import Verdict, utc_day
from shadowloop.records.runs import Run
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.in_flight import InFlight
from shadowloop.shadow.model_client import Answer, ModelClient
from shadowloop.shadow.pairings import table_digest
from shadowloop.shadow.purse import Purse
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_TRACES_AT_A_TIME = 64
_LONGEST_REASON = 300
_TOKENS_A_VERDICT = 300  # a sentence, and room for some reasoning

J = TypeVar("J", bound=JudgeModel)
Work = TypeVar("Work")


class JudgeWorker(ABC, Generic[J, Work]):
    """Making one raises `InputError` for a judge that cannot be run as configured.

    `unsettled` are the results that are tried again.
    """

    subject: ClassVar[str]  # what is judged, as `judge_charges` and the log name it
    _TITLE: ClassVar[str]
    _PENDING: ClassVar[tuple[str, str]]  # the query for pending work, and the table that it reads

    def __init__(
        self,
        derived: Derived,
        committer: Committer,
        agent: str,
        judge: J,
        unsettled: Collection[str] = (),
    ) -> None:
        config = derived.config
        try:
            self._client = ModelClient(judge, PriceList(config.prices))
        except InputError as error:
            raise InputError(f'{self._TITLE} of "{agent}": {error}') from None
        self.digest = table_digest(agent, config, *judge.identity)
        self._derived = derived
        self._agent = agent
        self._judge = judge
        self._unsettled = list(unsettled)
        self._id = uuid.uuid4().hex[:12]
        self._client.budget.purse = Purse(derived.store, self._id, "judge", agent, self.subject)
        self._mask = masker_for(config.privacy).text
        self._in_flight = InFlight(committer, judge.concurrency)
        self._results: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._charged_usd = 0.0

    @abstractmethod
    def watched(self, progress: Progress) -> object:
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

        def query(connection: Connection) -> tuple[list[Row], float]:
            whose = {"agent": agent, "subject": self.subject, "worker": self._id}
            charged = rows(connection, "judge_charged", **whose, day=day)
            pending = rows(
                connection,
                name,
                agent=agent,
                unsettled=self._unsettled,
                after_revision=after_revision,
                ended_after_us=ended_after_us,
            )
            return pending, charged[0]["usd"]

        tables = ("runs", "judge_charges", table)
        pending, charged = await asyncio.to_thread(with_tables, self._derived, tables, query)
        self._client.budget.others_spent(day, charged)
        return pending

    def choose(self, pending: list[Row]) -> list[Row]:
        return pending

    async def judge(self, pending: Sequence[Row]) -> None:
        """Returns when every verdict is durable, so that the next `find` gives none of these."""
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
        await self._in_flight.finish()

    async def finish(self, wait_s: float) -> None:
        await self._in_flight.finish(wait_s)
        await self._client.budget.close()
        await self._client.close()

    async def _ask(self, shown: str, schema: Mapping[str, Any], verdicts: int = 1) -> Answer:
        """`shown` is JSON, so that nothing in it can end its own quotation."""
        messages = [
            {"role": "system", "content": self._judge.system_prompt},
            {"role": "user", "content": shown},
        ]
        return await self._client.ask(messages, schema, verdicts * _TOKENS_A_VERDICT)

    def _particulars(self, run: Run, answer: Answer) -> dict[str, Any]:
        """The fields that every verdict has, but for its key, result and reason."""
        return {
            "definition": self._judge.definition,
            "model": self._judge.model,
            "run_id": run.run_id,
            "worker": self._id,
            "started_ns": answer.started_ns,
            "charged_usd": answer.charged_usd,
        }

    def _fit_to_store(self, text: str) -> str:
        return " ".join(self._mask(text).split())[:_LONGEST_REASON]

    async def _record(self, run: Run, verdict: Verdict, *, was_tried: bool) -> None:
        # That the budget is still spent is no news, however often a command finds it so.
        if verdict.result != "over_budget" or not was_tried:
            await self._in_flight.store(verdict.as_fact(run.trace_id, run.conversation_id))
        self._results[verdict.result] += 1
        self._charged_usd += verdict.charged_usd
        if not verdict.is_settled:
            # An endpoint's messages can differ each time, so the log goes by their start.
            kind = verdict.reason.partition(":")[0]
            self._failures[kind] += 1
            if str(so_far := self._failures[kind]).rstrip("0") == "1":
                log.warning(
                    "%s: %s got no verdict from the judge (%d so far): %s",
                    *(self._agent, self.subject, so_far, verdict.reason),
                )

    @property
    def _cost(self) -> str:
        return f", for ${self._charged_usd:.4f}" if self._charged_usd else ""


def without_verdict(answer: Answer) -> tuple[str, str]:
    """The result and the reason, for an answer that did not come or cannot be read."""
    if answer.result == "answered":
        return "failed", f"the answer holds no verdict: {answer.text.strip() or 'it is empty'}"
    return answer.result, answer.text
