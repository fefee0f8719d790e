"""What goes to a model and what comes back, whichever API carried it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shadowloop.records.base import record

Api = Literal["chat", "responses", "anthropic", "gemini", "bedrock"]
"""OpenAI's Chat Completions and Responses, Anthropic's Messages, Gemini, and Bedrock's Converse."""

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4
"""The tokens of a message's role and of the separators around it."""

MODALITIES = ("audio", "image", "video")
"""What a model reads or writes besides text, at rates that may differ."""

UNFINISHED = "error"
"""The finish reason of a reply that the provider failed to finish."""

REFUSAL = "refusal"
"""The finish reason of a reply that the API marks as the model's refusal."""


@record
class Text:
    """Text in a message."""

    content: str
    phase: str | None = field(default=None, compare=False)
    """The Responses API's label on a model's text: "commentary" or "final_answer"."""


@record
class Reasoning:
    """A model's reasoning, which is not shown to the user."""

    content: str
    signature: str | None = field(default=None, compare=False)
    """The provider's seal on it, without which Claude and Gemini do not take it back."""


@record
class ToolRequest:
    """A tool call that a model asked for. `arguments` is its text, which may not be valid JSON."""

    id: str | None
    name: str
    arguments: str


@record
class ToolResult:
    """The result of the `ToolRequest` with the same id."""

    id: str | None
    content: str
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Image:
    """An image by address, which is a `data:` URL when the bytes were sent inline."""

    url: str
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class Opaque:
    """A part of which only the type is known. A prompt that holds one cannot be sent again."""

    type: str


Part = Text | Reasoning | ToolRequest | ToolResult | Image | Opaque


@record
class Message:
    """One message of a conversation."""

    role: str
    parts: tuple[Part, ...]
    name: str | None = None

    @property
    def text(self) -> str:
        text = ""
        for part in self.parts:
            if type(part) is Text:
                text += part.content
        return text

    @property
    def requests(self) -> tuple[ToolRequest, ...]:
        return tuple([part for part in self.parts if type(part) is ToolRequest])

    @property
    def results(self) -> tuple[ToolResult, ...]:
        return tuple([part for part in self.parts if type(part) is ToolResult])

    @property
    def opens_turn(self) -> bool:
        """Whether the user said this. Some APIs also give tool results the user's role."""
        if self.role != "user":
            return False
        return not self.parts or len(self.results) < len(self.parts)


@record
class SideUsage:
    """Tokens that a call is billed for besides its own, as for compaction or a generated image."""

    model: str | None
    """The model that used them, if that is not the call's own."""

    counts: Mapping[str, int] = field(hash=False)
    """The counts, by the unit names of genai-prices."""

    def as_usage(self, call: "Usage") -> "Usage":
        """Return these counts as a usage. The call's own model serves them in the call's tier."""
        details = dict(self.counts)
        input_tokens, output_tokens, read, written = (
            details.pop(f"{kind}_tokens", 0)
            for kind in ("input", "output", "cache_read", "cache_write")
        )
        tier = (None, None) if self.model else (call.service_tier, call.speed)
        return Usage(
            input_tokens, output_tokens, read, written, None, details, *tier, call.inference_geo
        )


@record
class Usage:
    """What a call is billed by, as its response reports it.

    The input includes cached tokens, and the output reasoning ones.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int | None = None

    details: Mapping[str, int] | None = field(default=None, hash=False)
    """Other counts that can have a rate of their own, by the unit names of genai-prices.

    Examples are `cache_write_1h_tokens`, `input_audio_tokens` and `web_searches`. Tokens here are
    also part of the counts above.
    """

    service_tier: str | None = None
    """The tier that served the call, such as `flex`, `priority` or `batch`, unless the standard."""

    speed: str | None = None
    """The speed that served the call, such as Anthropic's `fast`, unless the standard."""

    inference_geo: str | None = None
    """The region to which Anthropic kept the call, if any."""

    stated_usd: float | None = None
    """What a gateway says that it billed. It is 0 for an answer from a local cache."""

    side_calls: tuple[SideUsage, ...] = ()

    @property
    def is_billable(self) -> bool:
        """Whether the call's cost can be known: it was stated, or both sides were counted."""
        return self.is_complete or self.stated_usd is not None

    @property
    def is_complete(self) -> bool:
        """Whether both sides of a chat call were counted. Some servers report 0 for unknown."""
        return bool(self.input_tokens) and self.output_tokens is not None

    def or_estimated(self, input_tokens: int, output_tokens: int) -> "Usage":
        """Return this usage, with these estimates for the counts that it lacks."""
        if self.is_complete:
            return self
        return replace(
            self,
            input_tokens=self.input_tokens or input_tokens,
            output_tokens=self.output_tokens or output_tokens,
        )


@record
class Reply:
    """A model's response to one request."""

    message: Message | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    model: str | None = None
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    """The request that one step sent to its model."""

    messages: tuple[Message, ...]
    tools: str | None = None
    """The JSON text of the tool definitions, as the GenAI conventions spell them."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The request's parameters, by their names in OpenAI's chat API."""

    gap: str | None = None
    """Why this is not the whole request, if it is not."""

    instructions: int = 0
    """How many of the first messages were given apart from the others, as instructions."""

    api: Api | None = None
    """The API that carried the request, where that is known."""

    extras: Mapping[str, Any] = field(default_factory=dict)
    """The settings that only that API has. A value of None was given, but not recorded."""

    was_cached: bool = False
    """Whether the reference's provider cached its prompts, so that another should be told to."""


@dataclass(slots=True, eq=False)
class PromptView:
    """The messages that one step's model saw, without a copy for each step.

    A conversation's steps share one `history`, which grows. This step saw its first `length` items.
    """

    system: Sequence[Message]
    history: Sequence[Message]
    length: int
    tools: str | None
    has_gap: bool = False
    """True if the model also had inputs that are not here, such as the system prompt."""

    @property
    def messages(self) -> Sequence[Message]:
        return self.history[: self.length]


def estimate_text_tokens(text: str | None) -> int:
    """Return a rough count of tokens. It counts bytes, which is fairer to non-Latin scripts."""
    if not text:
        return 0
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return -(-size // CHARACTERS_PER_TOKEN)


def estimate_tokens(messages: Iterable[Message]) -> int:
    """Return a rough count of the tokens in messages. Images and opaque parts count as none."""
    total = 0
    for message in messages:
        total += TOKENS_PER_MESSAGE
        for part in message.parts:
            if isinstance(part, ToolRequest):
                total += estimate_text_tokens(part.name + part.arguments)
            elif not isinstance(part, (Image, Opaque)):
                total += estimate_text_tokens(part.content)
    return total
