"""The two modes of mirroring: one step to a model, and one turn to a whole agent."""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from shadowloop.formats import genai
from shadowloop.formats.values import json_text
from shadowloop.records.messages import REFUSAL, Prompt
from shadowloop.records.privacy import contains_mask
from shadowloop.records.runs import Effect, Run, Step, ToolCall, TurnCall, TurnTrace
from shadowloop.rules.prices import PriceList
from shadowloop.sdk.candidate.protocol import TurnRequest, TurnResult
from shadowloop.server.candidates.model_client import (
    PricedAttempt,
    PricedEndpoint,
    ReferenceEndpoint,
    ServedModels,
    is_same_model,
)
from shadowloop.server.candidates.prompt_edits import fits
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.candidates.requests import SkipReason, build_question, uses_cache
from shadowloop.server.candidates.retries import OVER_BUDGET, ProviderFailure, Retrier
from shadowloop.server.candidates.runners import (
    agent_runner,
    mask_turn,
    play_within_budget,
)
from shadowloop.server.candidates.turns import NO_MESSAGE, LiveTurn, build_turn_request, split_turns
from shadowloop.server.checks.effects import effect_of
from shadowloop.server.config.candidates import AS_RECORDED, Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NO_CANDIDATE, Outcome, Result
from shadowloop.server.shadowing.experiments import Experiment, payers_in_order
from shadowloop.server.shadowing.mirror import Calls, Mirror, StepKind, step_kind
from shadowloop.server.shadowing.recorded_prompts import ReplacementGuard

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


class StepMirror(Mirror[Step]):
    """Asks a model about one step, and records what it chose. Nothing here can call a tool."""

    def __init__(
        self,
        experiment: Experiment,
        config: Config,
        served: ServedModels,
        guards: Mapping[str, ReplacementGuard],
    ) -> None:
        super().__init__(experiment, config)
        self._guards = guards
        self._served = served
        self._control = None if experiment.is_control else self._agent.control_for(experiment.name)
        self._endpoints: dict[str, PricedEndpoint] = {}
        self._run_locks = WeakValueDictionary[str, asyncio.Lock]()
        if not experiment.is_default:  # A default control must not stop anything from starting.
            self._endpoint(experiment.name)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[Step]:
        return run.steps

    async def prepare(self) -> None:
        """An endpoint needs nothing started."""

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()

    def may_have_control(self, part: Step) -> bool:
        if (control := self._control) is None:
            return self._experiment.is_control
        model = part.model if control.model == AS_RECORDED else control.model
        return model is not None and self._served.status(control, model).refusal is None

    def _endpoint(self, payer: str) -> PricedEndpoint:
        """Return the endpoint with this payer's key."""
        if payer not in self._endpoints:
            experiment, prices = self._experiment, PriceList(self._config.prices)
            key = {"api_key_env": experiment.payers[payer].api_key_env}
            settings, budget = self._candidate.model_copy(update=key), self.budgets[payer]
            self._endpoints[payer] = (
                ReferenceEndpoint(
                    settings, prices, budget, self._served, is_default=experiment.is_default
                )
                if experiment.is_control
                else PricedEndpoint(settings, prices, budget, waits_out_outages=True)
            )
        return self._endpoints[payer]

    def _payers(self, run: Run, part: Step) -> Sequence[str]:
        experiment = self._experiment
        samplers = {
            name: payer
            for name, payer in experiment.payers.items()
            if _selects_step(payer, run, part)
        }
        if experiment.preferred_payer and experiment.preferred_payer in samplers:
            return [experiment.preferred_payer]
        return payers_in_order(samplers or experiment.payers, run)

    def _reference_calls(self, run: Run, part: Step) -> tuple[StepKind, Calls]:
        requests = part.decision.requests if part.decision else ()
        recorded_effects = {
            call.tool: call.effect for call in run.calls if call.step == part.number
        }
        effects = [
            recorded_effects.get(request.name) or effect_of(request.name, run, self._agent)
            for request in requests
        ]
        return step_kind(effects), [(request.name, request.arguments) for request in requests]

    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        return [(request.name, request.arguments) for request in outcome.requests]

    async def _mirror(self, run: Run, part: Step, payer: str) -> Outcome:
        if not any(_selects_step(sampler, run, part) for sampler in self._experiment.samplers):
            return self._outcome(run, part, "left_out", "not among only_nodes or only_models")
        question = build_question(run, part, self._candidate)
        if isinstance(question, SkipReason):
            return self._outcome(run, part, "skipped", question.reason)
        if refusal := await self._why_prompt_refused(run, part):
            return self._outcome(run, part, "skipped", refusal)
        endpoint = self._endpoint(payer)
        if refusal := endpoint.why_not_served(question.model):
            return self._outcome(run, part, "skipped", refusal)
        # A step finds the one before it in the cache only once that has been answered.
        in_order = self._run_locks.setdefault(run.run_id, asyncio.Lock())
        async with in_order if any(map(uses_cache, run.steps)) else contextlib.nullcontext():
            priced = await endpoint.ask(question, part.context_tokens)
        if priced.is_over_budget:
            return self._over_budget(run, part, payer, **_charge_fields(priced, question))
        if priced.skipped:
            return self._outcome(
                run, part, "skipped", priced.skipped, **_charge_fields(priced, question)
            )
        reply = priced.attempt.reply
        if reply and part.usage and is_same_model(question.model, part.model or ""):
            cost_usd = endpoint.cost_if_cached_like(part.usage, reply, question.model)
            priced = priced._replace(cost_usd=cost_usd)
        return self._answer(run, part, question, priced)

    async def _why_prompt_refused(self, run: Run, step: Step) -> str | None:
        """Return why the candidate's prompt does not fit a step, or that no peer's does."""
        experiment = self._experiment
        if not experiment.peers:
            return await self._guards[experiment.name].why_refused(run, step)
        for name in payers_in_order(experiment.peers, run):
            peer = experiment.peers[name]
            is_asked = _selects_step(peer, run, step) and fits(step.prompt, peer)
            if is_asked and not await self._guards[name].why_refused(run, step):
                return None
        return NO_CANDIDATE

    def _answer(
        self, run: Run, step: Step, question: ModelQuestion, priced: PricedAttempt
    ) -> Outcome:
        attempt, cost = priced.attempt, priced.cost_usd
        details: dict[str, Any] = {
            **_charge_fields(priced, question),
            "started_ns": attempt.started_ns,
            "ended_ns": attempt.ended_ns,
            "masked": _contains_mask(question.prompt),
            "left_out": attempt.left_out,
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
        requests = [replace(call, arguments=mask(call.arguments)) for call in message.requests]
        return self._outcome(
            run, step, "answered", None, text=mask(message.text), requests=requests, **details
        )


def _charge_fields(priced: PricedAttempt, question: ModelQuestion) -> dict[str, Any]:
    charge = {"charged_usd": priced.charged_usd, "is_estimate": priced.is_estimate}
    return {"model": question.model, **charge}


def _contains_mask(prompt: Prompt) -> bool:
    messages = [genai.dump_message(message) for message in prompt.messages]
    return contains_mask(json_text([messages, prompt.tools, prompt.parameters]))


def _selects_step(candidate: Candidate, run: Run, step: Step) -> bool:
    return candidate.takes_step(step.node or run.agent, step.model)


class TurnMirror(Mirror[LiveTurn]):
    """Plays one turn to a whole agent, whose tool calls are answered from the recording."""

    def __init__(self, experiment: Experiment, config: Config) -> None:
        super().__init__(experiment, config)
        candidate = experiment.candidate
        self._runner = agent_runner(candidate)
        self._retrier = Retrier(experiment.title, self._send, candidate.retries)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[LiveTurn]:
        return split_turns(run, trace_runs)

    async def prepare(self) -> None:
        await self._runner.prepare()

    async def close(self) -> None:
        await self._runner.close()

    def _reference_calls(self, run: Run, part: LiveTurn) -> tuple[StepKind, Calls]:
        numbers = {step.number for step in part.steps}
        calls = [*(call for call in run.calls if call.step in numbers), *part.delegated]
        kind = step_kind([self._effect(run, call) for call in calls])
        return kind, self._writes(run, calls)

    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        return self._writes(run, outcome.play.calls if outcome.play else ())

    def _writes(self, run: Run, calls: Sequence[ToolCall | TurnCall]) -> Calls:
        return [(call.tool, call.arguments) for call in calls if self._effect(run, call) != "read"]

    def _effect(self, run: Run, call: ToolCall | TurnCall) -> Effect:
        return call.effect or effect_of(call.tool, run, self._agent)

    async def _mirror(self, run: Run, part: LiveTurn, payer: str) -> Outcome:
        request = build_turn_request(run, part, self._candidate, self._config)
        if isinstance(request, SkipReason):
            is_greeting = request.reason == NO_MESSAGE and not part.is_last
            return self._outcome(
                run, part, "left_out" if is_greeting else "skipped", request.reason
            )
        likely_usd = sum(step.cost_usd or 0.0 for step in part.steps)
        return await self._play(run, part, request, likely_usd)

    async def _send(
        self, call: tuple[TurnRequest, float]
    ) -> tuple[TurnResult, ProviderFailure | None]:
        request, likely_usd = call
        budget = self.budgets[self._experiment.name]
        played = await play_within_budget(
            budget,
            self._candidate,
            self._runner,
            request,
            likely_usd=likely_usd,
            max_usd=request.max_cost_usd,
        )
        if played.result == "over_budget" and not played.play.findings:
            return played, OVER_BUDGET
        return played, provider_failure(played)

    async def _play(
        self, run: Run, turn: LiveTurn, request: TurnRequest, likely_usd: float
    ) -> Outcome:
        retried = await self._retrier.wait_out((request, likely_usd))
        ended_ns = time.time_ns()
        steps = (step for attempt in retried.attempts for step in attempt.play.steps)
        charge = {
            "charged_usd": sum(attempt.charged_usd for attempt in retried.attempts),
            "is_estimate": any(attempt.is_estimate for attempt in retried.attempts),
            "model": next((step.model for step in steps if step.cost_usd is None), None),
        }
        if retried.unavailable:
            return self._outcome(run, turn, "skipped", retried.unavailable, **charge)
        if (played := retried.result) is None:
            return self._over_budget(run, turn, self._experiment.name, **charge)
        result, reason = played.result, played.reason
        if result in ("skipped", "over_budget") and played.play.findings:
            # An attempt at a side effect must show, though the turn could not be played out.
            result, reason = "failed", f"{played.play.findings[0].rule}, and then {reason}"
        delegated = tuple(
            TurnCall(
                1, call.tool, call.arguments, "live", call.result, bool(call.failed), call.effect
            )
            for call in turn.delegated
            if call.origin != "tool" and call.executed is not False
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
            masked=contains_mask(
                request.model_dump_json(include={"history", "message", "recorded"})
            ),
            play=replace(mask_turn(played.play, self._mask), delegated=delegated),
        )

    def _outcome(
        self, run: Run, part: LiveTurn, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        step_ids = tuple(step.step_id for step in part.steps)
        play = replace(details.pop("play", TurnTrace()), step_ids=step_ids)
        return super()._outcome(run, part, result, reason, play=play, **details)


def provider_failure(played: TurnResult) -> ProviderFailure | None:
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
