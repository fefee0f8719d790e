"""An endpoint, and what each question to it costs."""

import time
from typing import Any, NamedTuple

from shadowloop.records.budgets import assumed_price_note
from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.formats.values import count, json_text
from shadowloop.records.messages import Usage, estimate_text_tokens, estimate_tokens
from shadowloop.rules.own_prices import PriceList, assumed_cost_usd
from shadowloop.shadow.budget import Budget
from shadowloop.shadow.endpoint import Attempt, Endpoint, minimal_request
from shadowloop.shadow.retries import OVER_BUDGET, Retrier, Trouble

LIKELY_OUTPUT_TOKENS = 1_000
_RESERVED_OUTPUT_TOKENS = 8_000  # for a reply whose length the request does not limit
_LENGTH_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class _Question(NamedTuple):
    request: dict[str, Any]
    prompt_tokens: int
    output_tokens: int


class _Charged(NamedTuple):
    attempt: Attempt
    usd: float
    is_estimate: bool


class Priced(NamedTuple):
    """The last attempt at a question, with the cost of all attempts."""

    attempt: Attempt
    cost_usd: float | None
    """The last attempt's, by its reported usage."""
    charged_usd: float
    """That of all attempts, with estimates for those that reported no usage."""
    skipped: str | None = None
    """Why the attempt says nothing about the model: it starts with UNAVAILABLE or NOT_SERVED."""
    is_estimate: bool = False
    """Whether part of the charge rests on an assumed price, or on tokens that were not reported."""
    is_over_budget: bool = False
    """Whether the question was given up because too little is left. It is then `skipped` too."""

    @classmethod
    def unasked(cls, reason: str) -> "Priced":
        now_ns = time.time_ns()
        return cls(Attempt(now_ns, now_ns, None, reason), None, 0.0, reason)


class PricedEndpoint:
    """Charges each call to a budget, also a retry or a probe. Raises `InputError` without a key.

    Args:
        budget: None where the caller has reserved for the calls itself.
    """

    def __init__(
        self,
        keys: EndpointKeys,
        prices: PriceList,
        budget: Budget | None,
        *,
        waits_out_outages: bool = False,
    ) -> None:
        self._prices = prices
        self._keys = keys
        self._budget = budget
        self._waits_out_outages = waits_out_outages
        self._endpoint = Endpoint(keys)
        self.host = self._endpoint.host
        # Providers limit each model's rate separately.
        self._retriers: dict[str, Retrier[_Question, _Charged]] = {}

    async def close(self) -> None:
        await self._endpoint.close()

    def why_not_served(self, model: str) -> str | None:
        """Return why asking for this model is known to be of no use, if it is."""
        return None

    async def ask(
        self,
        request: dict[str, Any],
        prompt_tokens: int | None,
        output_tokens: int = LIKELY_OUTPUT_TOKENS,
    ) -> Priced:
        """Return the answer. The token counts are what the request is expected to use."""
        model = request["model"]
        if model not in self._retriers:
            self._retriers[model] = Retrier(model, self._send, self._keys.retries, _probe)
        retrier = self._retriers[model]
        prompt_tokens = prompt_tokens or estimate_text_tokens(json_text(request))
        question = _Question(request, prompt_tokens, output_tokens)
        tries = await (retrier.wait_out if self._waits_out_outages else retrier.retry)(question)
        if tries.result is None:
            priced = Priced.unasked(tries.unavailable or OVER_BUDGET.reason)
            priced = priced._replace(is_over_budget=tries.unavailable is None)
            if tries.every_result and tries.every_result[-1].attempt.reply is None:
                priced = priced._replace(attempt=tries.every_result[-1].attempt)
        else:
            attempt = tries.result.attempt
            usage = attempt.reply.usage if attempt.reply else None
            cost_usd = self._cost_usd(usage, model) if usage and usage.is_complete else None
            priced = Priced(attempt, cost_usd, 0.0)
        return priced._replace(
            charged_usd=sum(each.usd for each in tries.every_result),
            is_estimate=any(each.is_estimate for each in tries.every_result),
        )

    async def _send(self, question: _Question) -> tuple[_Charged, Trouble | None]:
        request, prompt_tokens, output_tokens = question
        limits = (count(request[name]) for name in _LENGTH_LIMITS if name in request)
        longest = next(filter(None, limits), None)
        likely_usd, most_usd = (
            self._counted_usd(Usage(prompt_tokens, longest or tokens), request["model"])
            for tokens in (output_tokens, max(output_tokens, _RESERVED_OUTPUT_TOKENS))
        )
        if self._budget is None:
            attempt, trouble = await self._endpoint.send(request)
            return self._charge(attempt, question), trouble
        async with self._budget.reserve(likely_usd, most_usd) as reservation:
            if reservation is None:
                self._budget.refuse()
                return _Charged(Priced.unasked(OVER_BUDGET.reason).attempt, 0.0, False), OVER_BUDGET
            attempt, trouble = await self._endpoint.send(request)
            charged = self._charge(attempt, question)
            reservation.charged_usd = charged.usd
        return charged, trouble

    def _charge(self, attempt: Attempt, question: _Question) -> _Charged:
        reply, model = attempt.reply, question.request["model"]
        if reply is None or reply.message is None:
            # The provider may have finished the answer that did not arrive.
            usage = Usage(question.prompt_tokens, question.output_tokens)
            usd = self._counted_usd(usage, model) if attempt.is_billed else 0.0
            return _Charged(attempt, usd, is_estimate=usd > 0)
        usage = reply.usage or Usage()
        if usage.is_complete and (cost_usd := self._cost_usd(usage, model)) is not None:
            return _Charged(attempt, cost_usd, is_estimate=False)
        usage = usage.or_estimated(question.prompt_tokens, estimate_tokens([reply.message]))
        usd = self._counted_usd(usage, model)
        return _Charged(attempt, usd, is_estimate=usd > 0)

    def _counted_usd(self, usage: Usage, model: str) -> float:
        """Return the cost, at the assumed price if the model has none."""
        if (usd := self._cost_usd(usage, model)) is not None:
            return usd
        if self._budget:
            self._budget.assume(assumed_price_note(model))
        return assumed_cost_usd(usage)

    def _cost_usd(self, usage: Usage, model: str) -> float | None:
        url = self._keys.base_url
        return self._prices.cost_usd(usage, model, time_ns=time.time_ns(), provider=url)


def _probe(question: _Question) -> _Question:
    return _Question(minimal_request(question.request), prompt_tokens=10, output_tokens=10)
