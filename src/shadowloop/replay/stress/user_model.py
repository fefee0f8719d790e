"""The model that writes for the user."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.replay.scenarios import Setup, UserUnavailable
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.model_client import Answer, ModelClient, object_schema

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
    is_estimate: bool


class UserModel:
    def __init__(self, setup: Setup, kind: str) -> None:
        model, prices = setup.agent.replay.stress.model, PriceList(setup.derived.config.prices)
        if model is None:
            raise InputError(
                f'the condition "{kind}" needs a model to write for the user; add '
                f'[agents.{setup.suite.agent}.replay.stress.model] with model = "NAME"'
            )
        self._model = model
        self._mask = masker_for(setup.derived.config.privacy).text
        self._reviews = setup.agent.replay.stress.review
        self._client = ModelClient(model, prices, setup.budget)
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
        charges: list[Answer] = []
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
            raise UserUnavailable(str(objection), *_total(charges))
        return Written(written, objection, *_total(charges))

    async def _review(
        self, task: Task, material: Mapping[str, object], charges: list[Answer]
    ) -> str | None:
        """For what no rule can see, such as a "not" that was dropped."""
        if not self._reviews:
            return None
        verdict = await self._ask(task.review + _VERDICT_FORM, material, _VERDICT, charges)
        if not isinstance(verdict.get("is_faithful"), bool):
            raise UserUnavailable(
                'its review is no JSON object with "is_faithful"', *_total(charges)
            )
        if verdict["is_faithful"]:
            return None
        return f"a review refused it: {self._mask(str(verdict.get('reason', '')))}"

    async def _ask(
        self,
        instructions: str,
        material: Mapping[str, object],
        properties: Mapping[str, Any],
        charges: list[Answer],
    ) -> Mapping[str, Any]:
        """`material` is sent as JSON, so that no text in it can pass for an instruction's end."""
        messages = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": orjson.dumps(material).decode()},
        ]
        async with self._places:
            if len(self._failures_running) >= _MOST_FAILURES_RUNNING:
                raise UserUnavailable(self._failures_running[-1], *_total(charges))
            answer = await self._client.ask(messages, object_schema(properties))
        charges.append(answer)
        if answer.result != "answered":
            self._failures_running.append(self._mask(answer.text))
            raise UserUnavailable(self._failures_running[-1], *_total(charges))
        self._failures_running.clear()
        return answer.as_object()


def _total(answers: list[Answer]) -> tuple[float, bool]:
    """Return what the answers were charged, and whether that is an estimate."""
    return sum(each.charged_usd for each in answers), any(each.is_estimate for each in answers)
