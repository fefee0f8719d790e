"""What `configure` chose for this process."""

from dataclasses import dataclass, field

from opentelemetry import trace

from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking import Masker


@dataclass
class Settings:
    tracer: trace.Tracer
    capture_content: bool = True
    prices: dict[str, Price] = field(default_factory=dict)
    masker: Masker = field(default_factory=lambda: Masker(Privacy()))


# Until `configure` is called, spans go to the application's provider, if it has or gets one.
settings = Settings(trace.get_tracer("shadowloop"))
