"""What `configure` chose for this process."""

from dataclasses import dataclass

from opentelemetry import trace


@dataclass
class Settings:
    tracer: trace.Tracer
    capture_content: bool = True


# Until `configure` is called, spans go to the application's provider, if it has or gets one.
settings = Settings(trace.get_tracer("shadowloop"))
