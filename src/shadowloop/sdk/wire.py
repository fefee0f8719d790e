"""A request as the OpenAI or Anthropic client is about to send it."""

from typing import Any, NamedTuple, Self

from shadowloop.records.formats.values import fields

_MODEL_PATHS = ("/chat/completions", "/responses", "/messages")


class WireRequest(NamedTuple):
    method: str
    path: str
    body: dict[str, Any]

    @classmethod
    def of(cls, options: Any) -> Self:
        """`options` is what the client's `request` method is given."""
        body = {**fields(options.json_data), **fields(options.extra_json)}
        return cls(options.method.lower(), options.url.partition("?")[0], body)

    @property
    def asks_a_model(self) -> bool:
        return self.method == "post" and self.path.endswith(_MODEL_PATHS)
