"""The keys that say how a model is reached, and how much of it may be used."""

from typing import Annotated, Literal

import orjson
from pydantic import Field, JsonValue, field_validator

from shadowloop.records.budgets import DEFAULT_BUDGET_USD
from shadowloop.records.config_table import OPENAI_URL, Address, Table
from shadowloop.records.ids import derive_id

_DECIDING = {"model", "base_url", "api", "parameters", "drop_parameters"}
OF_THE_QUESTION = (
    *("model", "messages", "input", "tools", "stream", "stream_options", "store", "n"),
    *("previous_response_id", "conversation", "background"),
)


class EndpointKeys(Table):
    model: Annotated[str, Field(min_length=1)] | None = None
    base_url: Address = OPENAI_URL
    api: Literal["chat", "responses"] = "chat"
    api_key_env: str | None = None
    parameters: dict[str, JsonValue] = {}
    drop_parameters: tuple[str, ...] = ()
    budget_usd_per_day: float = Field(default=DEFAULT_BUDGET_USD, ge=0)
    concurrency: int = Field(default=8, ge=1, le=1000)
    timeout_s: float = Field(default=60.0, gt=0)
    retries: int = Field(default=2, ge=0, le=10)


class AskedModel(EndpointKeys):
    """A model that gets questions of our own wording, where a candidate gets recorded ones."""

    model: str = Field(min_length=1)
    drop_parameters: tuple[Literal["store", "response_format"], ...] = ()

    @field_validator("parameters")
    @classmethod
    def _not_the_question(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in (*OF_THE_QUESTION, "instructions"):
            if name in parameters:
                raise ValueError(f'"{name}" cannot be a parameter: it is part of the question')
        return parameters

    def digest(self, *task: str) -> str:
        """Of the task, and of the keys that decide the answers."""
        chosen = self.model_dump(include=_DECIDING, exclude_defaults=True)
        return derive_id(*task, orjson.dumps(chosen, option=orjson.OPT_SORT_KEYS))
