"""Ask a configured model a question, within its budget."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shadowloop.records.candidates import AS_RECORDED
from shadowloop.records.endpoints import AskedModel
from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.messages import estimate_text_tokens
from shadowloop.records.outcomes import NOT_SERVED
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.budget import Budget
from shadowloop.shadow.priced_endpoint import Priced, PricedEndpoint
from shadowloop.shadow.reference_models import ReferenceEndpoint, ServedModels
from shadowloop.shadow.responses_request import as_responses_request

LIKELY_OUTPUT_TOKENS = 300  # a sentence, and room for some reasoning
_WRAPPED = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is the model's, unmasked. Without an answer, it says why there is none."""

    result: Literal["answered", "failed", "over_budget", "unavailable", "not_served"]
    text: str
    started_ns: int
    charged_usd: float = 0.0
    is_estimate: bool = False

    def as_object(self) -> Mapping[str, Any]:
        """Empty unless the whole text is JSON: amid prose, that may be quoted from the question."""
        unwrapped = _WRAPPED.fullmatch(self.text.strip()) if self.result == "answered" else None
        return fields(parse_json(unwrapped[1] if unwrapped else None))


def without_verdict(answer: Answer) -> tuple[str, str]:
    """The result and the reason to store, for an answer that did not come or cannot be read."""
    if answer.result == "answered":
        return "failed", f"the answer holds no verdict: {answer.text.strip() or 'it is empty'}"
    return "over_budget" if answer.result == "over_budget" else "failed", answer.text


def object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    """As strict structured output wants it. A model writes the properties in this order."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class ModelClient:
    """Making one raises `InputError` for a missing key.

    Args:
        served: Given for a default judge, whose model is named with each question.
    """

    def __init__(
        self,
        model: AskedModel,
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
        self._without_schemas: set[str] = set()  # the models that refuse structured output

    async def close(self) -> None:
        await self._endpoint.close()

    async def ask(
        self,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None = None,
        likely_output_tokens: int = LIKELY_OUTPUT_TOKENS,
        model: str | None = None,
    ) -> Answer:
        """`messages` are OpenAI chat messages of text. `schema` asks for JSON. It never raises."""
        started_ns, name = time.time_ns(), model or self._model.model
        if refusal := self._endpoint.why_not_served(name):
            return Answer("not_served", refusal, started_ns)
        prompt_tokens = estimate_text_tokens("".join(each["content"] for each in messages))
        try:
            priced = await self._call(name, messages, schema, prompt_tokens, likely_output_tokens)
        except Exception as error:  # noqa: BLE001 (or it would be asked, and paid, again)
            return Answer("failed", f"the call failed: {error!a}", started_ns)
        reply, charge = priced.attempt.reply, (started_ns, priced.charged_usd, priced.is_estimate)
        if priced.is_over_budget:
            reason = f"too little is left of the budget of ${self.budget.limit_usd:g} a day"
            return Answer("over_budget", reason, *charge)
        if priced.skipped and priced.skipped.startswith(NOT_SERVED):
            return Answer("not_served", priced.skipped, *charge)
        if priced.skipped:
            return Answer("unavailable", priced.skipped, *charge)
        if reply is None or reply.message is None:
            return Answer("failed", priced.attempt.error or "", *charge)
        return Answer("answered", reply.message.text, *charge)

    async def _call(
        self,
        name: str,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None,
        *tokens: int,
    ) -> Priced:
        """A default judge has no table in which to drop `response_format`, so it finds that out."""
        schema = None if name in self._without_schemas else schema
        priced = await self._endpoint.ask(self._request(name, messages, schema), *tokens)
        if schema and self._model.model == AS_RECORDED and priced.attempt.status in (400, 422):
            refused_usd = priced.charged_usd
            priced = await self._endpoint.ask(self._request(name, messages, None), *tokens)
            priced = priced._replace(charged_usd=refused_usd + priced.charged_usd)
            if priced.attempt.reply:
                self._without_schemas.add(name)
        return priced

    def _request(
        self, name: str, messages: Sequence[Mapping[str, str]], schema: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        model = self._model
        body: dict[str, Any] = {"model": name, "messages": messages, "store": False}
        if schema:
            strict = {"name": "answer", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": strict}
        body = {key: value for key, value in body.items() if key not in model.drop_parameters}
        if model.api == "responses":
            body = as_responses_request(body)
        return body | model.parameters
