"""A fact: one record in the append-only log, kept as it arrived."""

from typing import Literal, NamedTuple

Kind = Literal[
    "span",
    "log",
    "transcript",
    "decision",
    "feedback",
    "outcome",
    "reply_verdict",
    "run_verdict",
    "review",
    "replay",
    "start",
    "rejection",
    "charge",
]

# Every model span repeats the conversation so far, and every dialect names a role at the start
# of a message. Split there, a body is mostly pieces that a file needs to hold only once.
SEPARATOR = b"role"

LANGSMITH_EXPORT = "langsmith.export"
"""The scope of the spans that were made from an export of LangSmith's runs."""


class Fact(NamedTuple):
    """One record in the append-only log. The store fills in the last three fields."""

    kind: Kind
    trace_id: str
    group: str
    """The conversation, or else the trace. A file keeps a group's facts side by side."""
    time_ns: int
    """The fact's position in its group."""
    pieces: list[bytes]
    """The body, as `split_body` splits it. It is an OTLP `Span` or `LogRecord`, or else JSON."""
    envelope: bytes = b""
    """For a span or a log, an OTLP `ResourceSpans` with its resource and scope."""
    received_ns: int = 0
    writer: str = ""
    commit: int = 0

    @property
    def body(self) -> bytes:
        return SEPARATOR.join(self.pieces)


def split_body(body: bytes) -> list[bytes]:
    """Split a body into the pieces that a file stores only once.

    Messages are longer than 32 bytes, so more pieces than that allows would only cost memory.
    """
    return body.split(SEPARATOR, 16 + len(body) // 32)
