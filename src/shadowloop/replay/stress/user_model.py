"""The model that writes for the user."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage
from shadowloop.replay.scenarios import Setup, UserUnavailable
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.model_client import ModelClient, object_schema

_TRIES = 3


@dataclass(frozen=True, slots=True)
class Written:
    """With an `objection`, every try was refused, and this is the last."""

    answer: Mapping[str, Any]
    objection: str | None
    charged_usd: float


class UserModel:
    def __init__(self, setup: Setup, kind: str) -> None:
        model, prices = setup.agent.replay.stress.model, PriceList(setup.derived.config.prices)
        if model is None:
            raise InputError(
                f'the condition "{kind}" needs a model to write for the user; add '
                f'[agents.{setup.suite.agent}.replay.stress.model] with model = "NAME"'
            )
        price = prices.cost_usd(
            Usage(1, 1), model.model, time_ns=time.time_ns(), provider=model.base_url
        )
        if setup.budget_usd is not None and price is None:
            raise InputError(
                f'the user is played by "{model.model}", which has no price, so the budget cannot '
                f'be kept; give input and output under [prices."{model.model}"]'
            )
        self.digest = model.digest
        self._client = ModelClient(model, prices)
        self._places = asyncio.Semaphore(model.concurrency)
        setup.closing.push_async_callback(self._client.close)

    async def write(
        self,
        instructions: str,
        material: Mapping[str, object],
        properties: Mapping[str, Any],
        objection_to: Callable[[Mapping[str, Any]], str | None],
    ) -> Written:
        """`material` is sent as JSON, so that no text in it can pass for an instruction's end."""
        charged_usd = 0.0
        objection: str | None = None
        for _ in range(_TRIES):
            again = {"fault_of_your_last_try": objection} if objection else {}
            messages = [
                {"role": "system", "content": instructions},
                {"role": "user", "content": orjson.dumps({**material, **again}).decode()},
            ]
            async with self._places:
                answer = await self._client.ask(messages, object_schema(properties))
            charged_usd += answer.charged_usd
            if answer.result != "answered":
                raise UserUnavailable(answer.text, charged_usd)
            written = answer.as_object()
            if not isinstance(written.get("message"), str):
                objection = 'the answer is no JSON object with a "message"'
            elif not (objection := objection_to(written)):
                return Written(written, None, charged_usd)
        if not isinstance(written.get("message"), str):
            raise UserUnavailable(str(objection), charged_usd)
        return Written(written, objection, charged_usd)
