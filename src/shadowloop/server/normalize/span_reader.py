"""A stored span to an observation, through whichever dialect recognises it."""

from typing import Any

from shadowloop.records import attributes as names
from shadowloop.rules.prices import PriceList
from shadowloop.server.config.root import Config
from shadowloop.server.normalize.dialects import foreign, genai
from shadowloop.server.normalize.dialects.base import UNTIMED, Dialect, Values
from shadowloop.server.normalize.dialects.genai_content import PromptReader
from shadowloop.server.normalize.dialects.google_adk import GOOGLE_ADK
from shadowloop.server.normalize.dialects.openinference import (
    AUTOGEN,
    LANGCHAIN,
    LLAMA_INDEX,
    OPENAI_AGENTS,
    OPENINFERENCE,
)
from shadowloop.server.normalize.dialects.openllmetry import OPENLLMETRY
from shadowloop.server.normalize.dialects.pydantic import LOGFIRE, PYDANTIC_AI
from shadowloop.server.normalize.dialects.strands import STRANDS
from shadowloop.server.normalize.dialects.vercel import VERCEL
from shadowloop.server.normalize.spans import NormalizedSpan, StoredSpan

# The first that recognises a span reads it.
DIALECTS: tuple[Dialect, ...] = (
    genai.OWN_SDK,
    LANGCHAIN,
    LLAMA_INDEX,
    OPENAI_AGENTS,
    AUTOGEN,
    OPENINFERENCE,
    OPENLLMETRY,
    PYDANTIC_AI,
    LOGFIRE,
    GOOGLE_ADK,
    STRANDS,
    VERCEL,
    genai.CONVENTIONS,
)


class SpanReader:
    def __init__(self, config: Config, keep_prompts: bool) -> None:
        self.keeps_prompts = keep_prompts
        self.prices = PriceList(config.prices)
        self._prompts = PromptReader(keep_prompts)
        chosen = config.attributes
        self._renamed = {
            standard: own
            for standard, own in (
                (names.AGENT_NAME, chosen.agent),
                (names.AGENT_VERSION, chosen.version),
                (names.CONVERSATION, chosen.conversation),
            )
            if own
        }
        self._user_keys = frozenset(filter(None, (*names.USERS, chosen.user)))
        self.user_labels = tuple(filter(None, (*names.USER_LABELS, chosen.user)))

    def users_of(self, span: StoredSpan) -> list[str]:
        places = span.attributes, span.resource
        return [str(values[key]) for key in self._user_keys for values in places if key in values]

    def observe(self, span: StoredSpan, received_ns: int) -> NormalizedSpan:
        dialect, span = self.translate(span)
        return genai.observe(span, received_ns, dialect, self._prompts, self.prices)

    def translate(self, span: StoredSpan) -> tuple[str | None, StoredSpan]:
        """The name of the span's dialect, and the span in the GenAI conventions."""
        if genai.OWN_SDK.recognises(span) and not self._renamed:
            return genai.OWN_SDK.name, span
        dialect = next((each for each in DIALECTS if each.recognises(span)), None)
        named = self._named_by_user(span)
        if dialect is not None and dialect is not genai.OWN_SDK:
            span = _changed(span, dialect.translate(span))
            span = _changed(span, foreign.translate(span))
        return dialect.name if dialect else None, _changed(span, named)

    def _named_by_user(self, span: StoredSpan) -> dict[str, Any]:
        found = {
            standard: span.attributes.get(own, span.resource.get(own))
            for standard, own in self._renamed.items()
        }
        return {standard: value for standard, value in found.items() if value is not None}


def _changed(span: StoredSpan, changes: Values) -> StoredSpan:
    if not changes:
        return span
    values = {**span.attributes, **changes}
    return span._replace(
        attributes={name: values[name] for name in values if values[name] is not None},
        end_ns=None if changes.get(UNTIMED) else span.end_ns,
    )
