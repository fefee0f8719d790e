"""Step mode: ask a model one recorded step's question."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shadowloop.records.candidates import AS_RECORDED, Candidate
from shadowloop.records.config import Config
from shadowloop.records.formats.values import json_text
from shadowloop.records.messages import REFUSAL
from shadowloop.records.outcomes import Outcome
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Run, Step
from shadowloop.rules.arguments import matches
from shadowloop.rules.effects import effect_of
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.draws import StepKind
from shadowloop.shadow.mirror import Calls, Mirror, step_kind
from shadowloop.shadow.pairings import Pairing, payers_in_order
from shadowloop.shadow.priced_endpoint import Priced, PricedEndpoint
from shadowloop.shadow.reference_models import ReferenceEndpoint, ServedModels
from shadowloop.shadow.request import Unaskable, build_request


class StepMirror(Mirror[Step]):
    """It only records what the candidate chose. Nothing here can call a tool."""

    def __init__(self, pairing: Pairing, config: Config, served: ServedModels) -> None:
        super().__init__(pairing, config)
        self._served = served
        self._control = None if pairing.is_control else self._agent.control_for(pairing.name)
        self._endpoints: dict[str, PricedEndpoint] = {}
        if not pairing.is_default:  # A default control must not stop anything from starting.
            self._endpoint(pairing.name)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[Step]:
        return run.steps

    async def prepare(self) -> None:
        """An endpoint needs nothing started."""

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()

    def may_have_control(self, part: Step) -> bool:
        if (control := self._control) is None:
            return self._pairing.is_control
        model = part.model if control.model == AS_RECORDED else control.model
        return model is not None and self._served.of(control, model).refusal is None

    def _endpoint(self, payer: str) -> PricedEndpoint:
        """Return the endpoint with this payer's key."""
        if payer not in self._endpoints:
            pairing, prices = self._pairing, PriceList(self._config.prices)
            key = {"api_key_env": pairing.payers[payer].api_key_env}
            keys, budget = self._candidate.model_copy(update=key), self.budgets[payer]
            self._endpoints[payer] = (
                ReferenceEndpoint(keys, prices, budget, self._served, is_default=pairing.is_default)
                if pairing.is_control
                else PricedEndpoint(keys, prices, budget, waits_out_outages=True)
            )
        return self._endpoints[payer]

    def _payers(self, run: Run, part: Step) -> Sequence[str]:
        pairing = self._pairing
        choosers = {name: each for name, each in pairing.payers.items() if _takes(each, run, part)}
        if pairing.preferred_payer and pairing.preferred_payer in choosers:
            return [pairing.preferred_payer]
        return payers_in_order(choosers or pairing.payers, run)

    def _reference_calls(self, run: Run, part: Step) -> tuple[StepKind, Calls]:
        requests = part.decision.requests if part.decision else ()
        own = {call.tool: call.effect for call in run.calls if call.step == part.number}
        effects = [
            own.get(each.name) or effect_of(each.name, run, self._agent) for each in requests
        ]
        return step_kind(effects), [(each.name, each.arguments) for each in requests]

    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        return [(each.name, each.arguments) for each in outcome.requests]

    async def _mirror(self, run: Run, part: Step, payer: str) -> Outcome:
        if not any(_takes(each, run, part) for each in self._pairing.choosers):
            return self._outcome(run, part, "left_out", "not among only_nodes or only_models")
        request = build_request(run, part, self._candidate)
        if isinstance(request, Unaskable):
            return self._outcome(run, part, "skipped", request.reason)
        endpoint = self._endpoint(payer)
        if refusal := endpoint.why_not_served(request["model"]):
            return self._outcome(run, part, "skipped", refusal)
        priced = await endpoint.ask(request, part.context_tokens)
        if priced.is_over_budget:
            return self._over_budget(run, part, payer, **_charge(priced, request))
        if priced.skipped:
            return self._outcome(run, part, "skipped", priced.skipped, **_charge(priced, request))
        return self._answer(run, part, request, priced)

    def _answer(self, run: Run, step: Step, request: dict[str, Any], priced: Priced) -> Outcome:
        attempt, cost = priced.attempt, priced.cost_usd
        details: dict[str, Any] = {
            **_charge(priced, request),
            "started_ns": attempt.started_ns,
            "ended_ns": attempt.ended_ns,
            "masked": holds_mask(json_text(request)),
        }
        reply = attempt.reply
        if reply is None or reply.message is None:
            return self._outcome(run, step, "failed", attempt.error, **details)

        message = reply.message
        details.update(finish_reason=reply.finish_reason, usage=reply.usage, cost_usd=cost)
        if not (message.requests or message.text.strip() or reply.finish_reason == REFUSAL):
            reason = f"the reply is empty (finish reason: {reply.finish_reason or 'none'})"
            return self._outcome(run, step, "failed", reason, **details)
        mask = self._mask
        requests = [replace(each, arguments=mask(each.arguments)) for each in message.requests]
        return self._outcome(
            run, step, "answered", None, text=mask(message.text), requests=requests, **details
        )


def _charge(priced: Priced, request: dict[str, Any]) -> dict[str, Any]:
    charge = {"charged_usd": priced.charged_usd, "is_estimate": priced.is_estimate}
    return {"model": request["model"], **charge}


def _takes(candidate: Candidate, run: Run, step: Step) -> bool:
    nodes, models = candidate.only_nodes or ["*"], candidate.only_models or ["*"]
    return matches(step.node or run.agent, nodes) and matches(step.model or "", models)
