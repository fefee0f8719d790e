"""Normalizing a stored span, through whichever dialect recognises it."""

from typing import Any

from shadowloop.formats.values import parse_json, text
from shadowloop.records import attributes as names
from shadowloop.rules.prices import PriceList
from shadowloop.server.config.root import Config
from shadowloop.server.normalize.dialects import foreign, genai
from shadowloop.server.normalize.dialects.base import ENTRY, UNTIMED, Dialect, Values
from shadowloop.server.normalize.dialects.genai_content import PromptReader
from shadowloop.server.normalize.dialects.google_adk import GOOGLE_ADK
from shadowloop.server.normalize.dialects.langfuse import LANGFUSE, with_observation
from shadowloop.server.normalize.dialects.langsmith import LANGSMITH
from shadowloop.server.normalize.dialects.mlflow import MLFLOW, MLFLOW_AUTOLOG, unquoted
from shadowloop.server.normalize.dialects.openinference import (
    AUTOGEN,
    BEEAI,
    LANGCHAIN,
    LLAMA_INDEX,
    OPENAI_AGENTS,
    OPENINFERENCE,
)
from shadowloop.server.normalize.dialects.openllmetry import OPENLLMETRY
from shadowloop.server.normalize.dialects.pydantic import LOGFIRE, PYDANTIC_AI
from shadowloop.server.normalize.dialects.strands import STRANDS
from shadowloop.server.normalize.dialects.unknown import UNKNOWN_CALLS
from shadowloop.server.normalize.dialects.vercel import VERCEL
from shadowloop.server.normalize.spans import NormalizedSpan, StoredSpan

DIALECTS: tuple[Dialect, ...] = (
    genai.OWN_SDK,
    LANGCHAIN,
    LLAMA_INDEX,
    OPENAI_AGENTS,
    AUTOGEN,
    BEEAI,
    OPENINFERENCE,
    OPENLLMETRY,
    PYDANTIC_AI,
    LOGFIRE,
    GOOGLE_ADK,
    STRANDS,
    VERCEL,
    LANGSMITH,
    MLFLOW,
    MLFLOW_AUTOLOG,
    genai.CONVENTIONS,
    LANGFUSE,
    UNKNOWN_CALLS,
)
"""The first that recognises a span reads it, so the more specific ones come first."""


class SpanReader:
    """Normalizes spans with one configuration's prices and attribute names.

    It caches each conversation's last prompt, so reuse one reader for many spans. Prompts take much
    memory, and are kept in the result only with `keep_prompts`.
    """

    def __init__(self, config: Config, keep_prompts: bool) -> None:
        self.keeps_prompts = keep_prompts
        self.prices = PriceList(config.prices)
        self._prompts = PromptReader(keep_prompts)
        configured = config.attributes
        self._renamed = {
            standard: custom
            for standard, custom in (
                (names.AGENT_NAME, configured.agent),
                (names.AGENT_VERSION, configured.version),
                (names.CONVERSATION, configured.conversation),
            )
            if custom
        }
        self._user_keys = frozenset(filter(None, (*names.USERS, configured.user)))
        self.user_labels = tuple(filter(None, (*names.USER_LABELS, configured.user)))

    def users_of(self, span: StoredSpan) -> list[str]:
        """Return the user ids that the span or its resource names."""
        sources = span.attributes, span.resource
        named = (values[key] for key in self._user_keys for values in sources if key in values)
        # Langfuse and MLflow write values as JSON, with quotes around a text.
        return [text(parse_json(user)) or str(user) for user in named]

    def normalize(self, span: StoredSpan, received_ns: int) -> NormalizedSpan:
        """Return the span in the form that no longer depends on its dialect."""
        dialect, span = self.translate(span)
        return genai.normalize(span, received_ns, dialect, self._prompts, self.prices)

    def translate(self, span: StoredSpan) -> tuple[str | None, StoredSpan]:
        """Return the name of the span's dialect, and the span in the GenAI conventions."""
        if genai.OWN_SDK.recognises(span) and not self._renamed:
            return genai.OWN_SDK.name, span
        span = unquoted(span)
        dialect = next((known for known in DIALECTS if known.recognises(span)), None)
        named = self._configured_attributes(span)
        if dialect is not None and dialect is not genai.OWN_SDK:
            found = dialect.translate(span)
            if dialect is not LANGFUSE and LANGFUSE.recognises(span):
                found = with_observation(span, found)
            span = _with_attributes(span, found)
            span = _with_attributes(span, foreign.translate(span))
        return dialect.name if dialect else None, _with_attributes(span, named)

    def _configured_attributes(self, span: StoredSpan) -> dict[str, Any]:
        found = {
            standard: span.attributes.get(custom, span.resource.get(custom))
            for standard, custom in self._renamed.items()
        }
        return {standard: value for standard, value in found.items() if value is not None}


def _with_attributes(span: StoredSpan, changes: Values) -> StoredSpan:
    """Return the span with these attributes laid over its own. None removes one."""
    if not changes:
        return span
    values = {**span.attributes, **changes}
    return span._replace(
        attributes={name: values[name] for name in values if values[name] is not None},
        end_ns=None if changes.get(UNTIMED) else span.end_ns,
        is_entry=span.is_entry or ENTRY in changes,
    )
