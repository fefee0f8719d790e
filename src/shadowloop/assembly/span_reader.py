"""A stored span to an observation, through whichever dialect recognises it."""

from typing import Any

from shadowloop.assembly.dialects import genai
from shadowloop.assembly.dialects.dialect import Dialect
from shadowloop.assembly.dialects.genai_content import PromptReader
from shadowloop.assembly.dialects.google_adk import GOOGLE_ADK
from shadowloop.assembly.dialects.openinference import OPENINFERENCE
from shadowloop.assembly.dialects.openllmetry import OPENLLMETRY
from shadowloop.assembly.dialects.pydantic_ai import PYDANTIC_AI
from shadowloop.assembly.dialects.strands import STRANDS
from shadowloop.assembly.dialects.vercel import VERCEL
from shadowloop.assembly.observations import Observation
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.config import Config
from shadowloop.rules.own_prices import PriceList

# The first that recognises a span reads it.
DIALECTS: tuple[Dialect, ...] = (
    genai.OWN_SDK,
    OPENINFERENCE,
    OPENLLMETRY,
    PYDANTIC_AI,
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

    def observe(self, span: Span, received_ns: int) -> Observation:
        dialect = next((each for each in DIALECTS if each.recognises(span)), None)
        changes = {**(dialect.translate(span) if dialect else {}), **self._named_by_user(span)}
        if changes:
            values = {**span.attributes, **changes}
            span = span._replace(
                attributes={name: values[name] for name in values if values[name] is not None}
            )
        return genai.observe(
            span, received_ns, dialect.name if dialect else None, self._prompts, self.prices
        )

    def _named_by_user(self, span: Span) -> dict[str, Any]:
        found = {
            standard: span.attributes.get(own, span.resource.get(own))
            for standard, own in self._renamed.items()
        }
        return {standard: value for standard, value in found.items() if value is not None}
