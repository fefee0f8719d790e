"""Spans that look like model or tool calls, but are in no dialect. `doctor` reports them."""

import re
from functools import lru_cache

from shadowloop.server.normalize.dialects.base import Dialect

_NAME_OF_A_CALL = re.compile(
    r"(?:^|[._])(?:llm|prompts?|completions?|request[._]model|model[._](?:name|id)"
    r"|tool[._]?(?:name|calls?)|(?:input|output|prompt|completion|total)[._]?tokens|token_usage)"
    r"(?:$|[._])",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def _belongs_to_a_call(attribute: str) -> bool:
    return _NAME_OF_A_CALL.search(attribute) is not None


UNKNOWN_CALLS = Dialect(
    name="none known, but like model or tool calls",
    recognises=lambda span: any(map(_belongs_to_a_call, span.attributes)),
    translate=lambda span: {},
    content_setting="instrument the model's client too, as with OpenInference's "
    "OpenAIInstrumentor, or wrap it in sl.model",
)
