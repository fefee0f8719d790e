"""An endpoint, and what each question to it costs."""

import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from shadowloop.records.candidates import AS_RECORDED
from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage, estimate_tokens
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.endpoint import Attempt, Endpoint, minimal_request
from shadowloop.shadow.retries import Retrier

log = logging.getLogger(__name__)

# A recorded model with no price counts against a budget as an expensive one would.
_UNPRICED_INPUT_USD_PER_MILLION = 5
_UNPRICED_OUTPUT_USD_PER_MILLION = 25


class Priced(NamedTuple):
    """The last attempt at a question, with the cost of all attempts."""

    attempt: Attempt
    cost_usd: float | None
    """The last attempt's, by its reported usage."""
    charged_usd: float
    """That of all attempts, with estimates for those that reported no usage."""
    skipped: str | None = None
    """Why the attempt says nothing about the model: it starts with UNAVAILABLE or NOT_SERVED."""

    @classmethod
    def unasked(cls, reason: str) -> "Priced":
        now_ns = time.time_ns()
        return cls(Attempt(now_ns, now_ns, None, reason), None, 0.0, reason)


class PricedEndpoint:
    """Making one raises `InputError` for a missing key, or for a budget with no price."""

    def __init__(
        self, keys: EndpointKeys, prices: PriceList, *, waits_out_outages: bool = False
    ) -> None:
        self._prices = prices
        self._keys = keys
        self._waits_out_outages = waits_out_outages
        model = keys.model
        needs_price = keys.budget_usd_per_day is not None and model != AS_RECORDED
        if needs_price and self._price(Usage(1, 1), model) is None:
            raise InputError(
                f'there is no price for "{model}", so its budget cannot be kept; give '
                f'input and output under [prices."{model}"], or remove budget_usd_per_day'
            )
        self._endpoint = Endpoint(keys)
        self.host = self._endpoint.host
        # Providers limit each model's rate separately.
        self._retriers: dict[str, Retrier[dict[str, Any], Attempt]] = {}
        self._unpriced: set[str] = set()

    async def close(self) -> None:
        await self._endpoint.close()

    def why_not_served(self, model: str) -> str | None:
        """Return why asking for this model is known to be of no use, if it is."""
        return None

    def likely_usd(self, request: Mapping[str, Any], prompt_tokens: int, output: int) -> float:
        model = request["model"]
        usd = self._price(Usage(prompt_tokens, output), model)
        if usd is not None or self._keys.budget_usd_per_day is None:
            return usd or 0.0
        rates = _UNPRICED_INPUT_USD_PER_MILLION, _UNPRICED_OUTPUT_USD_PER_MILLION
        if model not in self._unpriced:
            self._unpriced.add(model)
            log.warning(
                'there is no price for "%s", so the budget counts $%d a million tokens of input '
                'and $%d of output; give its price under [prices."%s"]',
                *(model, *rates, model),
            )
        return (prompt_tokens * rates[0] + output * rates[1]) / 1e6

    async def ask(self, request: dict[str, Any], prompt_tokens: int) -> Priced:
        model = request["model"]
        if model not in self._retriers:
            send, retries = self._endpoint.send, self._keys.retries
            self._retriers[model] = Retrier(model, send, retries, minimal_request)
        retrier = self._retriers[model]
        tries = await (retrier.wait_out if self._waits_out_outages else retrier.retry)(request)
        charged_usd = sum(self._charge(each, request, prompt_tokens) for each in tries.every_result)
        if tries.result is None:
            priced = Priced.unasked(tries.unavailable or "")
            attempt = tries.every_result[-1] if tries.every_result else None
            if attempt and attempt.reply is None:
                priced = priced._replace(attempt=attempt)
            return priced._replace(charged_usd=charged_usd)
        reply = tries.result.reply
        return Priced(tries.result, self._price(reply.usage, model) if reply else None, charged_usd)

    def _charge(self, attempt: Attempt, request: Mapping[str, Any], prompt_tokens: int) -> float:
        reply = attempt.reply
        if reply is None or reply.message is None:
            return self.likely_usd(request, prompt_tokens, 0) if attempt.is_billed else 0.0
        if (cost_usd := self._price(reply.usage, request["model"])) is not None:
            return cost_usd
        usage = reply.usage or Usage()
        output = usage.output_tokens or estimate_tokens([reply.message])
        return self.likely_usd(request, usage.input_tokens or prompt_tokens, output)

    def _price(self, usage: Usage | None, model: str | None) -> float | None:
        url = self._keys.base_url
        return self._prices.cost_usd(usage, model, time_ns=time.time_ns(), provider=url)
