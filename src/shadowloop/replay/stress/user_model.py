"""The model that writes for the user."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage
from shadowloop.replay.scenarios import Setup, UserUnavailable
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.model_client import ModelClient, object_schema

_TRIES = 3
_MOST_FAILURES_RUNNING = 5  # before the model is taken to be down, and is asked no more
_VERDICT = {"reason": {"type": "string"}, "is_faithful": {"type": "boolean"}}
_VERDICT_FORM = '\nAnswer with JSON alone: {"reason": "one sentence", "is_faithful": true or false}'


@dataclass(frozen=True, slots=True)
class Task:
    """`answer` has the schema of each property, "message" among them.

    `review` instructs a second call, which sees the material and the answer as "draft".
    """

    instructions: str
    answer: Mapping[str, Any]
    review: str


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
        self._model = model
        self._mask = masker_for(setup.derived.config.privacy).text
        self._reviews = setup.agent.replay.stress.review
        self._client = ModelClient(model, prices)
        self._places = asyncio.Semaphore(model.concurrency)
        self._failures_running: list[str] = []
        setup.closing.push_async_callback(self._client.close)

    def digest(self, task: Task, *more: str) -> str:
        return self._model.digest(task.instructions, task.review if self._reviews else "", *more)

    async def write(
        self,
        task: Task,
        material: Mapping[str, object],
        objection_to: Callable[[Mapping[str, Any]], str | None],
    ) -> Written:
        charges: list[float] = []
        objection: str | None = None
        for _ in range(_TRIES):
            again = {"fault_of_your_last_try": objection} if objection else {}
            written = await self._ask(
                task.instructions, {**material, **again}, task.answer, charges
            )
            if not isinstance(written.get("message"), str):
                objection = 'the answer is no JSON object with a "message"'
                continue
            objection = objection_to(written) or await self._review(
                task, {**material, "draft": written}, charges
            )
            if not objection:
                break
        if not isinstance(written.get("message"), str):
            raise UserUnavailable(str(objection), sum(charges))
        return Written(written, objection, sum(charges))

    async def _review(
        self, task: Task, material: Mapping[str, object], charges: list[float]
    ) -> str | None:
        """For what no rule can see, such as a "not" that was dropped."""
        if not self._reviews:
            return None
        verdict = await self._ask(task.review + _VERDICT_FORM, material, _VERDICT, charges)
        if not isinstance(verdict.get("is_faithful"), bool):
            raise UserUnavailable('its review is no JSON object with "is_faithful"', sum(charges))
        if verdict["is_faithful"]:
            return None
        return f"a review refused it: {self._mask(str(verdict.get('reason', '')))}"

    async def _ask(
        self,
        instructions: str,
        material: Mapping[str, object],
        properties: Mapping[str, Any],
        charges: list[float],
    ) -> Mapping[str, Any]:
        """`material` is sent as JSON, so that no text in it can pass for an instruction's end."""
        messages = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": orjson.dumps(material).decode()},
        ]
        async with self._places:
            if len(self._failures_running) >= _MOST_FAILURES_RUNNING:
                raise UserUnavailable(self._failures_running[-1], sum(charges))
            answer = await self._client.ask(messages, object_schema(properties))
        charges.append(answer.charged_usd)
        if answer.result != "answered":
            self._failures_running.append(self._mask(answer.text))
            raise UserUnavailable(self._failures_running[-1], sum(charges))
        self._failures_running.clear()
        return answer.as_object()
