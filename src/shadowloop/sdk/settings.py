"""The settings that `configure` chose for this process."""

from dataclasses import dataclass, field

from opentelemetry import trace

from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.sdk.export.redaction import captures_content


@dataclass
class Settings:
    """Where spans go, and what they may hold."""

    tracer: trace.Tracer
    capture_content: bool = field(default_factory=captures_content)
    prices: dict[str, Price] = field(default_factory=dict)
    masker: Masker = field(default_factory=lambda: Masker(Privacy()))
    provider: object = None

    @property
    def has_other_processor(self) -> bool:
        """Whether the provider may also hand its spans to an exporter that is not ours."""
        active = getattr(self.provider, "_active_span_processor", None)
        return len(getattr(active, "_span_processors", ())) != 1


# Until `configure` is called, spans go to the application's provider, if it has or gets one.
settings = Settings(trace.get_tracer("shadowloop"))
