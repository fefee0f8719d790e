"""How many conversations a replay holds at once, and how large they are."""

from pydantic import Field

from shadowloop.records.config_table import Table


class LoadSettings(Table):
    """Without `max_turn_seconds`, each case keeps its own limit."""

    # A confined worker has 256 connections, and a conversation needs one.
    conversations: int = Field(default=50, ge=2, le=200)
    context_tokens: int = Field(default=15_000, ge=0, le=200_000)
    max_turn_seconds: float | None = Field(default=None, gt=0)
    ask_to_quote: bool = True
