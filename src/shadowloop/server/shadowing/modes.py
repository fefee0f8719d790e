"""Mirroring one step to a model, and one turn to a whole agent."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shadowloop.formats.values import json_text
from shadowloop.records.messages import REFUSAL
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Effect, Run, Step, ToolCall, TurnCall, TurnTrace
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.prices import PriceList
from shadowloop.sandbox.workers import SubprocessRunner
from shadowloop.sdk.candidate.protocol import TurnRequest, TurnResult
from shadowloop.server.candidates.model_client import (
    PricedAttempt,
    PricedEndpoint,
    ReferenceEndpoint,
    ServedModels,
)
from shadowloop.server.candidates.requests import SkipReason, build_request
from shadowloop.server.candidates.retries import OVER_BUDGET, ProviderFailure, Retrier
from shadowloop.server.candidates.runners import HttpRunner, play_within
from shadowloop.server.candidates.turns import NO_MESSAGE, LiveTurn, build_turn_request, split_turns
from shadowloop.server.checks.effects import effect_of
from shadowloop.server.config.candidates import AS_RECORDED, Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import Outcome, Result
from shadowloop.server.shadowing.experiments import Experiment, payers_in_order
from shadowloop.server.shadowing.mirror import Calls, Mirror, StepKind, step_kind


class StepMirror(Mirror[Step]):
    """It only records what the candidate chose. Nothing here can call a tool."""

    def __init__(self, pairing: Experiment, config: Config, served: ServedModels) -> None:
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
        samplers = {name: each for name, each in pairing.payers.items() if _takes(each, run, part)}
        if pairing.preferred_payer and pairing.preferred_payer in samplers:
            return [pairing.preferred_payer]
        return payers_in_order(samplers or pairing.payers, run)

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
        if not any(_takes(each, run, part) for each in self._pairing.samplers):
            return self._outcome(run, part, "left_out", "not among only_nodes or only_models")
        request = build_request(run, part, self._candidate)
        if isinstance(request, SkipReason):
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

    def _answer(
        self, run: Run, step: Step, request: dict[str, Any], priced: PricedAttempt
    ) -> Outcome:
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


def _charge(priced: PricedAttempt, request: dict[str, Any]) -> dict[str, Any]:
    charge = {"charged_usd": priced.charged_usd, "is_estimate": priced.is_estimate}
    return {"model": request["model"], **charge}


def _takes(candidate: Candidate, run: Run, step: Step) -> bool:
    nodes, models = candidate.only_nodes or ["*"], candidate.only_models or ["*"]
    return matches(step.node or run.agent, nodes) and matches(step.model or "", models)


# An exception of a model's client or of a framework, as the end of a traceback shows it.
_CLIENT_ERROR = re.compile(
    r"(?:openai|anthropic|litellm|groq|google\.genai|pydantic_ai|langchain_\w+)[\w.]*"
    r"\.(?P<name>\w+): (?:(?:Error code: |status_code: )?(?P<status>\d{3})\b)?"
)
_STATUS_BY_NAME = {
    "AuthenticationError": 401,
    "RateLimitError": 429,
    **dict.fromkeys(("InternalServerError", "ServiceUnavailableError"), 500),
    **dict.fromkeys(("APIConnectionError", "APITimeoutError"), 500),
}


class TurnMirror(Mirror[LiveTurn]):
    def __init__(self, pairing: Experiment, config: Config) -> None:
        super().__init__(pairing, config)
        candidate = pairing.candidate
        self._player = SubprocessRunner(candidate) if candidate.entry else HttpRunner(candidate)
        self._retrier = Retrier(pairing.title, self._send, candidate.retries)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[LiveTurn]:
        return split_turns(run, trace_runs)

    async def prepare(self) -> None:
        await self._player.prepare()

    async def close(self) -> None:
        await self._player.close()

    def _reference_calls(self, run: Run, part: LiveTurn) -> tuple[StepKind, Calls]:
        numbers = {step.number for step in part.steps}
        calls = [*(call for call in run.calls if call.step in numbers), *part.delegated]
        kind = step_kind([self._effect(run, call) for call in calls])
        return kind, self._writes(run, calls)

    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        return self._writes(run, outcome.play.calls if outcome.play else ())

    def _writes(self, run: Run, calls: Sequence[ToolCall | TurnCall]) -> Calls:
        return [(each.tool, each.arguments) for each in calls if self._effect(run, each) != "read"]

    def _effect(self, run: Run, call: ToolCall | TurnCall) -> Effect:
        return call.effect or effect_of(call.tool, run, self._agent)

    async def _mirror(self, run: Run, part: LiveTurn, payer: str) -> Outcome:
        job = build_turn_request(run, part, self._candidate, self._config)
        if isinstance(job, SkipReason):
            is_greeting = job.reason == NO_MESSAGE and not part.is_last
            return self._outcome(run, part, "left_out" if is_greeting else "skipped", job.reason)
        likely_usd = sum(step.cost_usd or 0.0 for step in part.steps)
        return await self._play(run, part, job, likely_usd)

    async def _send(
        self, request: tuple[TurnRequest, float]
    ) -> tuple[TurnResult, ProviderFailure | None]:
        job, likely_usd = request
        budget, play = self.budgets[self._pairing.name], self._player.play
        played = await play_within(
            budget, self._candidate, play, job, likely_usd=likely_usd, most_usd=job.max_cost_usd
        )
        if played.result == "over_budget" and not played.play.findings:
            return played, OVER_BUDGET
        return played, provider_trouble(played)

    async def _play(self, run: Run, turn: LiveTurn, job: TurnRequest, likely_usd: float) -> Outcome:
        tries = await self._retrier.wait_out((job, likely_usd))
        ended_ns = time.time_ns()
        steps = (step for each in tries.every_result for step in each.play.steps)
        charge = {
            "charged_usd": sum(each.charged_usd for each in tries.every_result),
            "is_estimate": any(each.is_estimate for each in tries.every_result),
            "model": next((step.model for step in steps if step.cost_usd is None), None),
        }
        if tries.unavailable:
            return self._outcome(run, turn, "skipped", tries.unavailable, **charge)
        if (played := tries.result) is None:
            return self._over_budget(run, turn, self._pairing.name, **charge)
        result, reason = played.result, played.reason
        if result in ("skipped", "over_budget") and played.play.findings:
            # An attempt at a side effect must show, though the turn could not be played out.
            result, reason = "failed", f"{played.play.findings[0].rule}, and then {reason}"
        delegated = tuple(
            TurnCall(
                1, each.tool, each.arguments, "live", each.result, bool(each.failed), each.effect
            )
            for each in turn.delegated
            if each.origin != "tool" and each.executed is not False
        )
        return self._outcome(
            run,
            turn,
            result,
            reason,
            started_ns=ended_ns - played.duration_ns,
            ended_ns=ended_ns,
            text=self._mask(played.reply),
            **charge,
            masked=holds_mask(job.model_dump_json(include={"history", "message", "recorded"})),
            play=replace(masked_play(played.play, self._mask), delegated=delegated),
        )

    def _outcome(
        self, run: Run, part: LiveTurn, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        step_ids = tuple(step.step_id for step in part.steps)
        play = replace(details.pop("play", TurnTrace()), step_ids=step_ids)
        return super()._outcome(run, part, result, reason, play=play, **details)


def provider_trouble(played: TurnResult) -> ProviderFailure | None:
    """Return the provider's error that ended a turn, where the exception shows one.

    A turn with findings stands as it is. Its connection may have been refused by the sandbox.
    """
    reason = played.reason or ""
    found = _CLIENT_ERROR.match(reason)
    if played.result != "failed" or played.play.findings or found is None:
        return None
    status = int(found["status"] or _STATUS_BY_NAME.get(found["name"], 0))
    if status in (401, 402) or "insufficient_quota" in reason:
        return ProviderFailure("account", reason)
    if status == 429:
        return ProviderFailure("rate_limit", reason)
    return ProviderFailure("unclear", reason) if status >= 500 else None


def masked_play(play: TurnTrace, mask: Callable[[str], str]) -> TurnTrace:
    return TurnTrace(
        steps=tuple(replace(each, text=mask(each.text)) for each in play.steps),
        calls=tuple(
            replace(
                each,
                arguments=each.arguments and mask(each.arguments),
                result=each.result and mask(each.result),
            )
            for each in play.calls
        ),
        findings=tuple(replace(each, detail=mask(each.detail)) for each in play.findings),
    )
