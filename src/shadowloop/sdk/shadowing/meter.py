"""The model calls of one turn: what they used, and whether another may be made."""

import time

from shadowloop.records.messages import Reply, Usage, estimate_tokens
from shadowloop.records.plays import PlayedStep
from shadowloop.records.runs import Finding
from shadowloop.rules.own_prices import PriceList
from shadowloop.sdk.requests import Request
from shadowloop.sdk.shadowing.jobs import Job
from shadowloop.sdk.snapshots import Snapshot

# A model with no known price is held to the cost limit as if it were a dear one.
_UNPRICED_USD_A_TOKEN = 5 / 1e6
_LONGEST_TEXT = 20_000


class Meter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._prices = PriceList(job.prices)
        self._counted_usd = 0.0
        self.steps: list[PlayedStep] = []
        self.charged_usd = 0.0

    def excess(self) -> Finding | None:
        """The limit that another step would pass."""
        job, step = self._job, len(self.steps) + 1
        if step > job.max_steps:
            return Finding(step, "max_steps", f"step {step} began (limit {job.max_steps})")
        if self._counted_usd > job.max_cost_usd:
            detail = f"${self._counted_usd:,.4f} spent (limit ${job.max_cost_usd:g})"
            return Finding(step, "max_cost_usd", detail)
        return None

    def add(self, request: Request, reply: Reply, provider: str | None, started_ns: int) -> None:
        said = [reply.message] if reply.message else []
        reported = reply.usage if reply.usage and reply.usage.input_tokens is not None else None
        usage = reported or Usage(request.estimate_tokens() or 0, estimate_tokens(said))
        cost_usd = self._prices.cost_usd(
            usage, reply.model, request.model, time_ns=started_ns, provider=provider
        )
        tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
        self._counted_usd += tokens * _UNPRICED_USD_A_TOKEN if cost_usd is None else cost_usd
        self.charged_usd += cost_usd or 0.0
        self.steps.append(
            PlayedStep(
                model=request.model or reply.model,
                started_ns=started_ns,
                ended_ns=time.time_ns(),
                usage=reported,
                context_tokens=usage.input_tokens,
                finish_reason=reply.finish_reason,
                cost_usd=cost_usd if reported else None,
                offers_tools=bool(request.tools),
                text=Snapshot(_LONGEST_TEXT).text(reply.message.text if reply.message else ""),
            )
        )
