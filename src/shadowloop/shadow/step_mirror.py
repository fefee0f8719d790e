"""Step mode: ask a model one recorded step's question."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shadowloop.records.config import Config
from shadowloop.records.formats.values import count, json_text
from shadowloop.records.outcomes import Outcome
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Run, Step
from shadowloop.rules.arguments import matches
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.mirror import Mirror
from shadowloop.shadow.pairings import Pairing
from shadowloop.shadow.priced_endpoint import PricedEndpoint
from shadowloop.shadow.request import Unaskable, build_request

_LIKELY_OUTPUT_TOKENS = 1_000  # reserved for a reply whose length the request does not limit
_LENGTH_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class StepMirror(Mirror[Step]):
    """It only records what the candidate chose. Nothing here can call a tool."""

    def __init__(self, pairing: Pairing, config: Config) -> None:
        super().__init__(pairing, config)
        self._choosers = pairing.choosers
        self._endpoint = PricedEndpoint(pairing.candidate, PriceList(config.prices))

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[Step]:
        return run.steps

    async def prepare(self) -> None:
        """An endpoint needs nothing started."""

    async def close(self) -> None:
        await self._endpoint.close()

    async def _mirror(self, run: Run, part: Step) -> Outcome:
        if not self._is_chosen(run, part):
            return self._outcome(run, part, "left_out", "not among only_nodes or only_models")
        request = build_request(run, part, self._candidate)
        if isinstance(request, Unaskable):
            return self._outcome(run, part, "skipped", request.reason)
        longest = next((count(request[name]) for name in _LENGTH_LIMITS if name in request), None)
        output_tokens = longest or _LIKELY_OUTPUT_TOKENS
        likely_usd = self._endpoint.likely_usd(request, part.context_tokens or 0, output_tokens)
        return await self._within_budget(
            run, part, likely_usd, lambda: self._ask(run, part, request)
        )

    def _is_chosen(self, run: Run, step: Step) -> bool:
        node, model = step.node or run.agent, step.model or ""
        return any(
            matches(node, each.only_nodes or ["*"]) and matches(model, each.only_models or ["*"])
            for each in self._choosers
        )

    async def _ask(self, run: Run, step: Step, request: dict[str, Any]) -> Outcome:
        attempt, cost, charged_usd = await self._endpoint.ask(request, step.context_tokens or 0)
        details: dict[str, Any] = {
            "started_ns": attempt.started_ns,
            "ended_ns": attempt.ended_ns,
            "model": request["model"],
            "charged_usd": charged_usd,
            "masked": holds_mask(json_text(request)),
        }
        reply = attempt.reply
        if reply is None or reply.message is None:
            return self._outcome(run, step, "failed", attempt.error, **details)

        message = reply.message
        details.update(finish_reason=reply.finish_reason, usage=reply.usage, cost_usd=cost)
        if not message.requests and not message.text.strip():
            reason = f"the reply is empty (finish reason: {reply.finish_reason or 'none'})"
            return self._outcome(run, step, "failed", reason, **details)
        mask = self._mask
        requests = [replace(each, arguments=mask(each.arguments)) for each in message.requests]
        return self._outcome(
            run, step, "answered", None, text=mask(message.text), requests=requests, **details
        )
