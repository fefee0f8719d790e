"""What a candidate's entry is called with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Turn:
    """One live turn: the user's new `message`, after the reference's `history`.

    `history` holds OpenAI chat messages, less the opening system prompt, which is `instructions`.
    `context` is what the live run gave to `annotate(context=...)`. `scratch` is an empty folder
    that lasts for this turn.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    message: str = ""
    context: Any = None
    instructions: str | None = None
    scratch: Path | None = None
