"""Mirror one step: ask the candidate, within its budget, and say what came of it."""

import time
import uuid
from dataclasses import replace
from typing import Any

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.config import Config
from shadowloop.records.formats.values import count, json_text
from shadowloop.records.messages import Usage, estimate_tokens
from shadowloop.records.outcomes import Outcome, Result
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Run, Step
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.budget import Budget, check_priced
from shadowloop.shadow.endpoint import Attempt, Endpoint
from shadowloop.shadow.pending import Pairing, is_chosen
from shadowloop.shadow.request import Unaskable, build_request

_LIKELY_OUTPUT_TOKENS = 1_000  # reserved for a reply whose length the request does not limit
_LENGTH_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class StepMirror:
    """It only records what the candidate chose. Nothing here can call a tool."""

    def __init__(self, pairing: Pairing, config: Config) -> None:
        prices = PriceList(config.prices)
        self._masker = masker_for(config.privacy)
        check_priced(pairing.candidate, prices)
        self._prices = prices
        self.worker = uuid.uuid4().hex[:12]
        self.budget = Budget(pairing.candidate.budget_usd_per_day)
        self.endpoint = Endpoint(pairing.candidate)
        self._name = pairing.name
        self._candidate = pairing.candidate
        self._definition = pairing.candidate.definition

    async def mirror(self, run: Run, step: Step) -> Outcome:
        try:
            return await self._mirror(run, step)
        except Exception as error:  # noqa: BLE001 (a step with no outcome would be lost in silence)
            cause = ascii(error)[:200]
            return self._outcome(run, step, "skipped", f"the request could not be made: {cause}")

    async def _mirror(self, run: Run, step: Step) -> Outcome:
        if not is_chosen(run, step, self._candidate):
            return self._outcome(run, step, "left_out", "not among only_nodes or only_models")
        request = build_request(run, step, self._candidate)
        if isinstance(request, Unaskable):
            return self._outcome(run, step, "skipped", request.reason)
        longest = next((count(request[name]) for name in _LENGTH_LIMITS if name in request), None)
        reserved = (
            self._price(Usage(step.context_tokens or 0, longest or _LIKELY_OUTPUT_TOKENS)) or 0.0
        )
        if not await self.budget.reserve(reserved):
            budget = self._candidate.budget_usd_per_day
            reason = f"the step could cost more than is left of the budget of ${budget:g} a day"
            return self._outcome(run, step, "over_budget", reason)

        charged, when_ns = reserved, time.time_ns()
        try:
            outcome = self._judge(run, step, await self.endpoint.ask(request))
            charged, when_ns = outcome.charged_usd, outcome.started_ns
        finally:
            self.budget.settle(reserved, charged, when_ns)
        return outcome.model_copy(update={"masked": holds_mask(json_text(request))})

    def _judge(self, run: Run, step: Step, attempt: Attempt) -> Outcome:
        prompt_usd = self._price(Usage(step.context_tokens or 0, 0)) or 0.0
        details: dict[str, Any] = {
            "started_ns": attempt.started_ns,
            "ended_ns": attempt.ended_ns,
            "model": self._candidate.model,
            "charged_usd": attempt.unanswered * prompt_usd,
        }
        reply = attempt.reply
        if reply is None or reply.message is None:
            return self._outcome(run, step, "failed", attempt.error, **details)

        message = reply.message
        cost = self._price(reply.usage)
        estimate = self._price(Usage(step.context_tokens or 0, estimate_tokens([message])))
        details["charged_usd"] += (estimate or 0.0) if cost is None else cost
        details.update(finish_reason=reply.finish_reason, usage=reply.usage, cost_usd=cost)
        if not message.requests and not message.text.strip():
            reason = f"the reply is empty (finish reason: {reply.finish_reason or 'none'})"
            return self._outcome(run, step, "failed", reason, **details)
        # Masked as the reference's decision was, or equal calls would differ.
        mask = self._masker.text
        requests = [replace(each, arguments=mask(each.arguments)) for each in message.requests]
        return self._outcome(
            run, step, "answered", None, text=mask(message.text), requests=requests, **details
        )

    def _price(self, usage: Usage | None) -> float | None:
        model, url = self._candidate.model, self._candidate.base_url
        return self._prices.cost_usd(usage, model, time_ns=time.time_ns(), provider=url)

    def _outcome(
        self, run: Run, step: Step, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        now_ns = time.time_ns()
        return Outcome(
            run_id=run.run_id,
            step_id=step.step_id,
            candidate=self._name,
            definition=self._definition,
            worker=self.worker,
            result=result,
            reason=reason and self._masker.text(reason),
            **{"started_ns": now_ns, "ended_ns": now_ns, **details},
        )
