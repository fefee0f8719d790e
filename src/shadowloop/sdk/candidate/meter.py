"""Counts the model calls of one turn, and decides whether another may be made."""

import time
from dataclasses import dataclass

from shadowloop.records.messages import Reply, Usage, estimate_tokens
from shadowloop.records.prices import assumed_price_note
from shadowloop.records.runs import Finding, TurnStep
from shadowloop.rules.prices import PriceList, assumed_cost_usd
from shadowloop.sdk.candidate.protocol import TurnRequest
from shadowloop.sdk.tracing.requests import ModelRequest
from shadowloop.sdk.tracing.snapshots import Snapshot

_MAX_TEXT_CHARS = 20_000


@dataclass
class _PendingModelCall:
    request: ModelRequest
    usd: float | None = None
    """The prompt's estimated cost. It is worked out only when it is needed."""


class TurnMeter:
    """The steps and the cost of one turn so far."""

    def __init__(self, turn_request: TurnRequest) -> None:
        self._turn_request = turn_request
        self._prices = PriceList(turn_request.prices)
        self._max_step_usd = 0.0
        self._has_estimates = False
        self._unpriced_model: str | None = None
        self.steps: list[TurnStep] = []
        self.charged_usd = 0.0
        self._in_flight: list[_PendingModelCall] = []
        self._unread = 0

    @property
    def calls(self) -> int:
        """How many model calls have begun."""
        return len(self.steps) + len(self._in_flight) + self._unread

    @property
    def has_calls_in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def in_flight_usd(self) -> float:
        """The estimated cost of the prompts that are not answered yet."""
        for call in self._in_flight:
            if call.usd is None:
                call.usd = self._prompt_usd(call.request)
        return sum(call.usd or 0.0 for call in self._in_flight)

    @property
    def is_estimate(self) -> bool:
        """Whether the charge rests on an assumed price, or on tokens that were not reported."""
        return self._has_estimates or self.in_flight_usd > 0

    def can_afford(self, request: ModelRequest) -> bool:
        """Return whether the budget covers this call, which may cost as much as any before it."""
        if self._turn_request.budget_usd is None:
            return True
        prompts_usd = self.in_flight_usd + self._prompt_usd(request)
        calls_usd = max(prompts_usd, self._max_step_usd * (len(self._in_flight) + 1))
        return round(self.charged_usd + calls_usd - self._turn_request.budget_usd, 9) <= 0

    def begin(self, request: ModelRequest) -> None:
        """Count a call as in flight."""
        self._in_flight.append(_PendingModelCall(request))

    def forget(self, request: ModelRequest | None) -> None:
        """Stop counting a call as in flight, if it was."""
        for index, call in enumerate(self._in_flight):
            if call.request is request:
                del self._in_flight[index]
                return

    def add_unread(self, request: ModelRequest) -> None:
        """Count a call whose reply will not be seen, at the cost of its prompt."""
        usd = self._prompt_usd(request)
        self._unread += 1
        self._has_estimates |= usd > 0
        self.charged_usd += usd

    def _prompt_usd(self, request: ModelRequest) -> float:
        prompt = Usage(request.estimate_tokens() or 1, 0)
        usd = self._prices.cost_usd(prompt, request.model, time_ns=time.time_ns())
        return assumed_cost_usd(prompt) if usd is None else usd

    def exceeded_limit(self) -> Finding | None:
        """Return a finding for the limit that another step would exceed, if there is one."""
        turn_request, step = self._turn_request, self.calls + 1
        if step > turn_request.max_steps:
            return Finding(step, "max_steps", f"step {step} began (limit {turn_request.max_steps})")
        if (spent_usd := self.charged_usd + self.in_flight_usd) > turn_request.max_cost_usd:
            detail = f"${spent_usd:,.4f} spent (limit ${turn_request.max_cost_usd:g})"
            if self._unpriced_model:
                detail += f". {assumed_price_note(self._unpriced_model)}"
            return Finding(step, "max_cost_usd", detail)
        return None

    def add(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        """Charge an answered call and add it as a step. Missing usage or prices are estimated."""
        self.forget(request)
        messages = [reply.message] if reply.message else []
        reported = reply.usage if reply.usage and reply.usage.input_tokens is not None else None
        is_reported = reply.usage is not None and reply.usage.is_billable
        usage = (reply.usage or Usage()).or_estimated(
            request.estimate_tokens() or 0, estimate_tokens(messages)
        )
        cost_usd = self._prices.cost_usd(
            usage, reply.model, request.model, time_ns=started_ns, provider=provider
        )
        usd = cost_usd
        if usd is None:
            usd = self._prices.estimated_usd(
                usage, reply.model, request.model, time_ns=started_ns, provider=provider
            )
        if usd is None:
            usd, self._unpriced_model = assumed_cost_usd(usage), request.model or reply.model
        self._has_estimates |= usd > 0 and (cost_usd is None or not is_reported)
        self.charged_usd += usd
        self._max_step_usd = max(self._max_step_usd, usd)
        self.steps.append(
            TurnStep(
                model=request.model or reply.model,
                started_ns=started_ns,
                ended_ns=time.time_ns(),
                usage=reported,
                context_tokens=usage.input_tokens,
                finish_reason=reply.finish_reason,
                cost_usd=cost_usd if is_reported else None,
                offers_tools=bool(request.tools),
                text=Snapshot(_MAX_TEXT_CHARS).text(reply.message.text if reply.message else ""),
            )
        )
