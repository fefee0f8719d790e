"""A fact: one thing that the store was told, kept as it came."""

from typing import Literal, NamedTuple

Kind = Literal[
    "span",
    "log",
    "transcript",
    "decision",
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


class Fact(NamedTuple):
    """`group` keeps a conversation's facts side by side in a file, in order of `time_ns`.

    The body of a span or log is an OTLP `Span` or `LogRecord`, and its envelope a `ResourceSpans`
    with its resource and scope. Other bodies are JSON. The store fills in the last three fields.
    """

    kind: Kind
    trace_id: str
    group: str
    time_ns: int
    pieces: list[bytes]
    envelope: bytes = b""
    received_ns: int = 0
    writer: str = ""
    commit: int = 0

    @property
    def body(self) -> bytes:
        return SEPARATOR.join(self.pieces)


def split_body(body: bytes) -> list[bytes]:
    """Messages are longer than 32 bytes. More pieces than that allows would only cost memory."""
    return body.split(SEPARATOR, 16 + len(body) // 32)
