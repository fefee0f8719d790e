"""Calls to a model with retries, prices and a budget.

There are three layers. `PricedEndpoint` sends a question and charges for it.
`ReferenceEndpoint` also checks which model answered. `ModelClient` builds the question from text
messages, for judges and for the model that plays the user.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from shadowloop.formats.chat import parse_messages
from shadowloop.formats.values import fields, parse_json
from shadowloop.records.messages import Prompt, Reply, Usage, estimate_text_tokens, estimate_tokens
from shadowloop.records.prices import assumed_price_note
from shadowloop.rules.prices import PriceList, assumed_cost_usd
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.endpoint import EndpointAttempt, ModelEndpoint
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.candidates.retries import OVER_BUDGET, ProviderFailure, Retrier
from shadowloop.server.candidates.truncation import TruncationCheck, padded
from shadowloop.server.config.candidates import EndpointSettings, ModelSettings
from shadowloop.server.config.providers import provider_at
from shadowloop.server.facts.outcomes import NOT_SERVED, TRUNCATED

log = logging.getLogger(__name__)


LIKELY_OUTPUT_TOKENS = 1_000
_RESERVED_OUTPUT_TOKENS = 8_000  # This applies where the request sets no limit.

RECHECK_S = 600.0
"""How long a model that is not served is left alone before it is tried again."""
_FREE_RECHECK_S = 30.0  # A refusal costs nothing, unlike another model's reply.
_MAX_FAILURES = 3  # The first requests may fail for another cause, such as their length.
_MODEL_NAME = re.compile(
    r"(?:.*/)?(?P<model>.+?)"
    r"(?:[-@](?P<snapshot>\d{4}-\d\d-\d\d|\d{8}|\d{4}|0\d\d)|[-:]latest)?(?:\.gguf)?",
    re.DOTALL,
)

LIKELY_ANSWER_TOKENS = 300  # This is a sentence, with room for some reasoning.
_WRAPPED_JSON = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


class _ModelCall(NamedTuple):
    """A question, with the tokens that it is expected to use."""

    question: ModelQuestion
    prompt_tokens: int
    output_tokens: int


class _ChargedAttempt(NamedTuple):
    attempt: EndpointAttempt
    usd: float
    is_estimate: bool


class PricedAttempt(NamedTuple):
    """The last attempt at a question, with the cost of all attempts."""

    attempt: EndpointAttempt
    cost_usd: float | None
    """The cost of the last attempt, by its reported usage."""
    charged_usd: float
    """The cost of all attempts, with estimates for those that reported no usage."""
    skipped: str | None = None
    """Why the attempt says nothing about the model: see UNAVAILABLE, NOT_SERVED and TRUNCATED."""
    is_estimate: bool = False
    """Whether part of the charge rests on an assumed price, or on tokens that were not reported."""
    is_over_budget: bool = False
    """Whether the question was given up because too little is left. It is then `skipped` too."""

    @classmethod
    def not_sent(cls, reason: str) -> "PricedAttempt":
        """Return the result of a request that was skipped for this reason."""
        now_ns = time.time_ns()
        return cls(EndpointAttempt(now_ns, now_ns, None, reason), None, 0.0, reason)


class PricedEndpoint:
    """An endpoint that charges each call to a budget, including retries and probes.

    The constructor raises `InputError` if the API key is missing.

    Args:
        budget: None where the caller has reserved for the calls itself.
        waits_out_outages: Whether to wait for a provider that is down, after the usual retries.
    """

    def __init__(
        self,
        settings: EndpointSettings,
        prices: PriceList,
        budget: Budget | None,
        *,
        waits_out_outages: bool = False,
    ) -> None:
        self._prices = prices
        self._settings = settings
        self._budget = budget
        self._waits_out_outages = waits_out_outages
        self._endpoint = ModelEndpoint(settings)
        self.host, self.url = self._endpoint.host, self._endpoint.url
        # Providers limit each model's rate separately.
        self._retriers: dict[str, Retrier[_ModelCall, _ChargedAttempt]] = {}
        self._truncation: dict[str, TruncationCheck] = defaultdict(TruncationCheck)

    async def close(self) -> None:
        await self._endpoint.close()

    def why_not_served(self, model: str) -> str | None:
        """Return why asking for this model is known to be of no use, if it is."""
        return None

    async def ask(
        self,
        question: ModelQuestion,
        prompt_tokens: int | None,
        output_tokens: int = LIKELY_OUTPUT_TOKENS,
    ) -> PricedAttempt:
        """Return the answer. The token counts are what the question is expected to use."""
        estimate = question.estimate_tokens()
        call = _ModelCall(question, prompt_tokens or estimate, output_tokens)
        priced = await self._ask_with_retries(call)
        expected, counted = min(estimate, call.prompt_tokens), _counted_tokens(priced)
        check = self._truncation[question.model]
        # The providers themselves refuse a prompt that is too long.
        if not counted or provider_at(self.url) or not check.is_suspicious(expected, counted):
            return priced
        if not check.is_known_truncated(expected, counted):
            again = await self._ask_with_retries(call._replace(question=padded(question)))
            priced = priced._replace(charged_usd=priced.charged_usd + again.charged_usd)
            recounted = _counted_tokens(again)
            if not recounted or not check.confirm(expected, counted, recounted):
                return priced
        return priced._replace(skipped=TRUNCATED)

    async def _ask_with_retries(self, call: _ModelCall) -> PricedAttempt:
        model = call.question.model
        if model not in self._retriers:
            self._retriers[model] = Retrier(model, self._send, self._settings.retries, _probe)
        retrier = self._retriers[model]
        retried = await (retrier.wait_out if self._waits_out_outages else retrier.retry)(call)
        if retried.result is None:
            priced = PricedAttempt.not_sent(retried.unavailable or OVER_BUDGET.reason)
            priced = priced._replace(is_over_budget=retried.unavailable is None)
            if retried.attempts and retried.attempts[-1].attempt.reply is None:
                priced = priced._replace(attempt=retried.attempts[-1].attempt)
        else:
            attempt = retried.result.attempt
            cost_usd = self._cost_usd(attempt.reply, model) if attempt.reply else None
            priced = PricedAttempt(attempt, cost_usd, 0.0)
        return priced._replace(
            charged_usd=sum(charged.usd for charged in retried.attempts),
            is_estimate=any(charged.is_estimate for charged in retried.attempts),
        )

    async def _send(self, call: _ModelCall) -> tuple[_ChargedAttempt, ProviderFailure | None]:
        question, prompt_tokens, output_tokens = call
        max_tokens = question.max_output_tokens(self._settings)
        likely_usd, max_usd = (
            self._estimated_usd(Usage(prompt_tokens, max_tokens or tokens), question.model)
            for tokens in (output_tokens, max(output_tokens, _RESERVED_OUTPUT_TOKENS))
        )
        if self._budget is None:
            attempt, failure = await self._endpoint.send(question)
            return self._charge(attempt, call), failure
        async with self._budget.reserve(likely_usd, max_usd) as reservation:
            if reservation is None:
                self._note_assumed_price(question.model)
                self._budget.refuse()
                return _ChargedAttempt(
                    PricedAttempt.not_sent(OVER_BUDGET.reason).attempt, 0.0, False
                ), OVER_BUDGET
            attempt, failure = await self._endpoint.send(question)
            charged = self._charge(attempt, call)
            reservation.charged_usd = charged.usd
        return charged, failure

    def _charge(self, attempt: EndpointAttempt, call: _ModelCall) -> _ChargedAttempt:
        reply, model = attempt.reply, call.question.model
        if reply is None or reply.message is None:
            # The provider may have finished the answer that did not arrive.
            usage = Usage(call.prompt_tokens, call.output_tokens)
            if not attempt.is_billed:
                return _ChargedAttempt(attempt, 0.0, is_estimate=False)
        elif (cost_usd := self._cost_usd(reply, model)) is not None:
            return _ChargedAttempt(attempt, cost_usd, is_estimate=False)
        else:
            output_tokens = estimate_tokens([reply.message])
            usage = (reply.usage or Usage()).or_estimated(call.prompt_tokens, output_tokens)
        self._note_assumed_price(model)
        usd = self._estimated_usd(usage, model)
        return _ChargedAttempt(attempt, usd, is_estimate=usd > 0)

    def _cost_usd(self, reply: Reply, model: str) -> float | None:
        """Return an answer's cost. Behind a gateway, only the answer may name the real model."""
        if reply.usage is None or not reply.usage.is_billable:
            return None
        return self._prices.cost_usd(
            reply.usage, reply.model, model, time_ns=time.time_ns(), provider=self.url
        )

    def cost_if_cached_like(self, reference: Usage, reply: Reply, model: str) -> float | None:
        """Return an answer's cost, had it found no more in the cache than the reference did.

        The reference's own model finds the whole prompt there, because the live agent or the
        control has just sent it. In production it would not.
        """
        usd, usage = self._cost_usd(reply, model), reply.usage
        if not (usd and usage and usage.input_tokens and reference.input_tokens):
            return usd
        scale = usage.input_tokens / reference.input_tokens
        if usage.cache_read_tokens <= (read := round(reference.cache_read_tokens * scale)):
            return usd
        counted = replace(usage, stated_usd=None)
        details = {
            name: tokens for name, tokens in (usage.details or {}).items() if "cache" not in name
        }
        details |= {
            name: round(tokens * scale)
            for name, tokens in (reference.details or {}).items()
            if "cache" in name
        }
        written = round(reference.cache_write_tokens * scale)
        colder = replace(
            counted, cache_read_tokens=read, cache_write_tokens=written, details=details
        )
        return (
            usd * self._estimated_usd(colder, model) / (self._estimated_usd(counted, model) or usd)
        )

    def _estimated_usd(self, usage: Usage, model: str) -> float:
        """Return what a call of unknown cost counts as, at the assumed price if there is none."""
        now_ns = time.time_ns()
        usd = self._prices.estimated_usd(usage, model, time_ns=now_ns, provider=self.url)
        return assumed_cost_usd(usage) if usd is None else usd

    def _note_assumed_price(self, model: str) -> None:
        if self._budget and not self._prices.knows(model, self.url):
            self._budget.assume(assumed_price_note(model))


def _probe(call: _ModelCall) -> _ModelCall:
    """Return the cheapest call that shows whether this call's model is up."""
    return _ModelCall(call.question.probe(), prompt_tokens=10, output_tokens=10)


def _counted_tokens(priced: PricedAttempt) -> int | None:
    """Return the endpoint's own count of the prompt's tokens."""
    reply = priced.attempt.reply
    return reply.usage.input_tokens if reply and reply.usage else None


def is_same_model(one: str, other: str) -> bool:
    """Return whether two names are of one model. An undated name matches any of its snapshots."""
    first, second = _MODEL_NAME.fullmatch(one.lower()), _MODEL_NAME.fullmatch(other.lower())
    if not first or not second or first["model"] != second["model"]:
        return False
    return len({first["snapshot"], second["snapshot"]} - {None}) <= 1


@dataclass
class _ModelStatus:
    """What is known about one model at one endpoint."""

    is_served: bool = False
    failures: int = 0
    refusal: str | None = None
    recheck_s: float = 0.0


class ServedModels:
    """What one process has learnt about which endpoint serves which model."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str | None, str], _ModelStatus] = defaultdict(_ModelStatus)

    def status(self, settings: EndpointSettings, model: str) -> _ModelStatus:
        return self._statuses[settings.base_url, settings.api, model]

    def why_not_served(self, settings: EndpointSettings, model: str) -> str | None:
        """Return why the model is not served there, or None if it is or should be checked again."""
        model_status = self.status(settings, model)
        return model_status.refusal if time.monotonic() < model_status.recheck_s else None


class ReferenceEndpoint(PricedEndpoint):
    """An endpoint for a control or a default judge, which checks the model named in each reply.

    llama.cpp answers to any name, and a control that is really the candidate would excuse every
    difference.
    """

    def __init__(
        self,
        settings: EndpointSettings,
        prices: PriceList,
        budget: Budget,
        served: ServedModels,
        *,
        is_default: bool,
    ) -> None:
        super().__init__(settings, prices, budget, waits_out_outages=True)
        self._served = served
        self._is_default = is_default
        self._first_call = asyncio.Lock()

    def why_not_served(self, model: str) -> str | None:
        return self._served.why_not_served(self._settings, model)

    async def ask(
        self,
        question: ModelQuestion,
        prompt_tokens: int | None,
        output_tokens: int = LIKELY_OUTPUT_TOKENS,
    ) -> PricedAttempt:
        model_status = self._served.status(self._settings, question.model)
        if not model_status.is_served:
            # Calls go one at a time until one is answered, so a wrong model is paid for once.
            async with self._first_call:
                if not model_status.is_served:
                    return await self._ask_and_check(
                        question, prompt_tokens, output_tokens, model_status
                    )
        return await self._ask_and_check(question, prompt_tokens, output_tokens, model_status)

    async def _ask_and_check(
        self,
        question: ModelQuestion,
        prompt_tokens: int | None,
        output_tokens: int,
        model_status: _ModelStatus,
    ) -> PricedAttempt:
        model = question.model
        if refusal := self.why_not_served(model):
            return PricedAttempt.not_sent(refusal)
        priced = await super().ask(question, prompt_tokens, output_tokens)
        reply, status, cause = priced.attempt.reply, priced.attempt.status, priced.attempt.error
        if reply:
            if is_same_model(model, reply.model) if reply.model else not self._is_default:
                model_status.is_served, model_status.failures, model_status.refusal = True, 0, None
                return priced
            cause = f'"{reply.model[:100]}" answered' if reply.model else "the reply names no model"
        is_certain = reply or status == 404 or (status == 403 and not model_status.is_served)
        # A request that is refused for its schema is asked again without.
        may_be_the_schema = status in (400, 422) and "response_format" in question.prompt.parameters
        if not is_certain and (model_status.is_served or priced.skipped or may_be_the_schema):
            return priced

        # Until the model has been seen there, a failure may be that of any other model.
        model_status.failures += 1
        refusal = f'{NOT_SERVED}: asked for "{model}", {cause}'
        if is_certain or model_status.failures >= _MAX_FAILURES:
            if model_status.refusal is None:
                log.warning("no control or default judge is asked at %s: %s", self.host, refusal)
            model_status.is_served, model_status.refusal = False, refusal
            model_status.recheck_s = time.monotonic() + (
                RECHECK_S if reply else min(RECHECK_S, _FREE_RECHECK_S)
            )
        return priced._replace(skipped=refusal)


@dataclass(frozen=True, slots=True)
class ModelAnswer:
    """A model's answer to a question, with its cost."""

    result: Literal["answered", "failed", "over_budget", "unavailable", "not_served"]
    text: str
    """The model's text, unmasked. Without an answer, it says why there is none."""
    started_ns: int
    charged_usd: float = 0.0
    is_estimate: bool = False

    def as_object(self) -> Mapping[str, Any]:
        """Return the answer as a JSON object, or an empty one unless the whole text is JSON.

        JSON in the middle of prose is ignored, because it may be quoted from the question.
        """
        unwrapped = (
            _WRAPPED_JSON.fullmatch(self.text.strip()) if self.result == "answered" else None
        )
        return fields(parse_json(unwrapped[1] if unwrapped else None))


def without_verdict(answer: ModelAnswer) -> tuple[str, str]:
    """Return the result and reason to store for an answer that is missing or cannot be read."""
    if answer.result == "answered":
        return "failed", f"the answer holds no verdict: {answer.text.strip() or 'it is empty'}"
    return "over_budget" if answer.result == "over_budget" else "failed", answer.text


def object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return a schema for strict structured output. A model writes the properties in order."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class ModelClient:
    """A client that asks a configured model questions in text.

    The constructor raises `InputError` if the API key is missing.

    Args:
        served: Given for a default judge, whose model is named with each question.
    """

    def __init__(
        self,
        model: ModelSettings,
        prices: PriceList,
        budget: Budget,
        *,
        waits_out_outages: bool = False,
        served: ServedModels | None = None,
    ) -> None:
        self.budget = budget
        self._model = model
        self._endpoint = (
            ReferenceEndpoint(model, prices, budget, served, is_default=True)
            if served
            else PricedEndpoint(model, prices, budget, waits_out_outages=waits_out_outages)
        )
        self._without_schemas: set[str] = set()  # These models refuse structured output.

    async def close(self) -> None:
        await self._endpoint.close()

    async def ask(
        self,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None = None,
        likely_output_tokens: int = LIKELY_ANSWER_TOKENS,
        model: str | None = None,
    ) -> ModelAnswer:
        """Return the model's answer. A failure is returned too, and never raised.

        Args:
            messages: OpenAI chat messages that hold only text.
            schema: The JSON schema that the answer should follow.
            model: The model to ask in place of the configured one.
        """
        started_ns, name = time.time_ns(), model or self._model.model
        if refusal := self._endpoint.why_not_served(name):
            return ModelAnswer("not_served", refusal, started_ns)
        prompt_tokens = estimate_text_tokens("".join(message["content"] for message in messages))
        try:
            priced = await self._call(name, messages, schema, prompt_tokens, likely_output_tokens)
        except Exception as error:  # noqa: BLE001 (or it would be asked, and paid, again)
            return ModelAnswer("failed", f"the call failed: {error!a}", started_ns)
        reply, charge = priced.attempt.reply, (started_ns, priced.charged_usd, priced.is_estimate)
        if priced.is_over_budget:
            reason = f"too little is left of the budget of ${self.budget.limit_usd:g} a day"
            return ModelAnswer("over_budget", reason, *charge)
        if priced.skipped and priced.skipped.startswith(NOT_SERVED):
            return ModelAnswer("not_served", priced.skipped, *charge)
        if priced.skipped == TRUNCATED:
            return ModelAnswer("failed", TRUNCATED, *charge)
        if priced.skipped:
            return ModelAnswer("unavailable", priced.skipped, *charge)
        if reply is None or reply.message is None:
            return ModelAnswer("failed", priced.attempt.error or "", *charge)
        return ModelAnswer("answered", reply.message.text, *charge)

    async def _call(
        self,
        name: str,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None,
        *tokens: int,
    ) -> PricedAttempt:
        """Send the question, and send it again without its schema if a default judge refuses that.

        A default judge has no settings in which the user could drop `response_format`.
        """
        schema = None if name in self._without_schemas else schema
        priced = await self._endpoint.ask(_question(name, messages, schema), *tokens)
        is_default = isinstance(self._endpoint, ReferenceEndpoint)
        if schema and is_default and priced.attempt.status in (400, 422):
            refused_usd = priced.charged_usd
            priced = await self._endpoint.ask(_question(name, messages, None), *tokens)
            priced = priced._replace(charged_usd=refused_usd + priced.charged_usd)
            if priced.attempt.reply:
                self._without_schemas.add(name)
        return priced


def _question(
    model: str, messages: Sequence[Mapping[str, str]], schema: Mapping[str, Any] | None
) -> ModelQuestion:
    strict = {
        "type": "json_schema",
        "json_schema": {"name": "answer", "strict": True, "schema": schema},
    }
    parameters = {"response_format": strict} if schema else {}
    return ModelQuestion(Prompt(parse_messages(messages), parameters=parameters), model)
