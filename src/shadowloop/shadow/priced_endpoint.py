"""An endpoint, and what each question to it costs."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from shadowloop.records.candidates import AS_RECORDED
from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage, estimate_tokens
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.endpoint import Attempt, Endpoint


class Priced(NamedTuple):
    """`cost_usd` is by reported usage. `charged_usd` adds estimates for all that reported none."""

    attempt: Attempt
    cost_usd: float | None
    charged_usd: float


class PricedEndpoint:
    def __init__(self, keys: EndpointKeys, prices: PriceList) -> None:
        self._prices = prices
        self._url = keys.base_url
        model = keys.model
        needs_price = keys.budget_usd_per_day is not None and model != AS_RECORDED
        if needs_price and self._price(Usage(1, 1), model) is None:
            raise InputError(
                f'there is no price for "{model}", so its budget cannot be kept; give '
                f'input and output under [prices."{model}"], or remove budget_usd_per_day'
            )
        self._endpoint = Endpoint(keys)

    async def close(self) -> None:
        await self._endpoint.close()

    def likely_usd(self, request: Mapping[str, Any], prompt_tokens: int, output: int) -> float:
        return self._price(Usage(prompt_tokens, output), request["model"]) or 0.0

    async def ask(self, request: dict[str, Any], prompt_tokens: int) -> Priced:
        attempt = await self._endpoint.ask(request)
        unanswered_usd = attempt.unanswered * self.likely_usd(request, prompt_tokens, 0)
        reply = attempt.reply
        if reply is None or reply.message is None:
            return Priced(attempt, None, unanswered_usd)
        cost = self._price(reply.usage, request["model"])
        estimate = self.likely_usd(request, prompt_tokens, estimate_tokens([reply.message]))
        return Priced(attempt, cost, unanswered_usd + (estimate if cost is None else cost))

    def _price(self, usage: Usage | None, model: str | None) -> float | None:
        return self._prices.cost_usd(usage, model, time_ns=time.time_ns(), provider=self._url)
