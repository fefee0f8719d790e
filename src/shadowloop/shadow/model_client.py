"""Ask a configured model a question, within its budget."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shadowloop.records.endpoints import AskedModel
from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.messages import estimate_text_tokens
from shadowloop.rules.own_prices import PriceList
from shadowloop.shadow.budget import Budget
from shadowloop.shadow.priced_endpoint import PricedEndpoint
from shadowloop.shadow.responses_request import as_responses_request

_LIKELY_OUTPUT_TOKENS = 300  # a sentence, and room for some reasoning
_WRAPPED = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is the model's, unmasked. Without an answer, it says why there is none."""

    result: Literal["answered", "failed", "over_budget"]
    text: str
    started_ns: int
    charged_usd: float = 0.0

    def as_object(self) -> Mapping[str, Any]:
        """Empty unless the whole text is JSON: amid prose, that may be quoted from the question."""
        unwrapped = _WRAPPED.fullmatch(self.text.strip()) if self.result == "answered" else None
        return fields(parse_json(unwrapped[1] if unwrapped else None))


def object_schema(properties: Mapping[str, Any]) -> dict[str, Any]:
    """As strict structured output wants it. A model writes the properties in this order."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class ModelClient:
    """Making one raises `InputError` for a missing key, or for a budget with no price."""

    def __init__(self, model: AskedModel, prices: PriceList) -> None:
        self.budget = Budget(model.budget_usd_per_day)
        self._model = model
        self._endpoint = PricedEndpoint(model, prices)

    async def close(self) -> None:
        await self._endpoint.close()

    async def ask(
        self,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None = None,
        likely_output_tokens: int = _LIKELY_OUTPUT_TOKENS,
    ) -> Answer:
        """`messages` are OpenAI chat messages of text. `schema` asks for JSON. It never raises."""
        started_ns = time.time_ns()
        request = self._request(messages, schema)
        prompt_tokens = estimate_text_tokens("".join(each["content"] for each in messages))
        likely_usd = self._endpoint.likely_usd(request, prompt_tokens, likely_output_tokens)

        async def call() -> Answer:
            try:
                attempt, _, charged_usd = await self._endpoint.ask(request, prompt_tokens)
            except Exception as error:  # noqa: BLE001 (or it would be asked, and paid, again)
                return Answer("failed", f"the call failed: {error!a}", started_ns, likely_usd)
            if attempt.reply is None or attempt.reply.message is None:
                return Answer("failed", attempt.error or "", started_ns, charged_usd)
            return Answer("answered", attempt.reply.message.text, started_ns, charged_usd)

        if answer := await self.budget.spend(likely_usd, call):
            return answer
        reason = f"too little is left of the budget of ${self._model.budget_usd_per_day:g} a day"
        return Answer("over_budget", reason, started_ns)

    def _request(
        self, messages: Sequence[Mapping[str, str]], schema: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        model = self._model
        body: dict[str, Any] = {"model": model.model, "messages": messages, "store": False}
        if schema:
            strict = {"name": "answer", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": strict}
        body = {name: value for name, value in body.items() if name not in model.drop_parameters}
        if model.api == "responses":
            body = as_responses_request(body)
        return body | model.parameters
