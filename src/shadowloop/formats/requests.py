"""A request to a model as every codec reads it and writes it, and the helpers that they share.

A request's settings are of two kinds. *Parameters* exist in most APIs, and go by their names in
OpenAI's chat API. *Extras* belong to one API, and go by their path in its body, such as
`reasoning.context`. An extra whose value is None was given, but only its name is recorded.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shadowloop.formats.values import fields, is_given
from shadowloop.records.base import derive_id
from shadowloop.records.messages import Api, Message, Part, Prompt, ToolRequest, ToolResult

SYSTEM_ROLES = ("system", "developer")

EARLIER_REASONING = "the reasoning of earlier steps"
"""Its name among what a request leaves out."""

DEFAULT_PARAMETERS = {
    "temperature": 1,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "verbosity": "medium",
    "response_format": {"type": "text"},
    # These say only in which of its two notations Gemini was given a schema.
    "tools.parameters": "Schema",
    "generationConfig.responseSchema": "Schema",
}
"""The values that change nothing, so that leaving them out changes nothing either."""

# The tool call ids that each family of models accepts. They go by the model's name, since
# gateways and local servers pass each maker's rule on.
_CALL_ID_PATTERNS = (
    (re.compile(r"[sx]tral"), re.compile(r"[A-Za-z0-9]{9}")),
    (re.compile(r"claude"), re.compile(r"[A-Za-z0-9_-]+")),
    (re.compile(r"gpt|\bo\d"), re.compile(r".{1,40}")),
)
_PORTABLE_ID_LENGTH = 9  # Every provider accepts so many letters and digits.
_FIELD_NAME = re.compile(r"[\w.-]{1,60}")


class ParsedRequest(NamedTuple):
    """A request in any API, taken apart.

    The messages are left unparsed, so that the SDK can parse only those that are new.
    """

    api: Api
    model: str | None
    system: tuple[Part, ...]
    raw_messages: Sequence[object]
    parse_messages: Callable[[Sequence[object]], tuple[Message, ...]]
    """Parses `raw_messages`, or any end of them."""
    tools: Sequence[object]
    """The tool definitions, in a form that `chat.parse_tools` reads."""
    parameters: dict[str, Any]
    extras: dict[str, Any]
    unrecorded: tuple[str, ...] = ()
    """The names of inputs that the model had and that cannot be recorded. They bar mirroring."""
    streamed: bool = False
    previous_id: str | None = None
    """The reply that this request continues, where the provider keeps the history."""
    conversation: str | None = None
    """The provider's id of the history that it keeps."""

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.parse_messages(self.raw_messages)


class ApiRequest(NamedTuple):
    """A request that is ready to be sent."""

    api: Api
    body: dict[str, Any]
    headers: Mapping[str, str]
    left_out: tuple[str, ...]
    """The names of what the prompt had and this request lacks."""
    tool_names: Mapping[str, str] = {}
    """The real name of each tool that had to be sent under another."""


class OutgoingPrompt:
    """A prompt on its way to one model.

    A codec takes each setting that it sends. Whatever it leaves is reported, so nothing can be
    dropped in silence.
    """

    def __init__(
        self,
        prompt: Prompt,
        tools: Sequence[dict[str, Any]],
        model: str,
        host: str,
        refused: Collection[str] = (),
    ) -> None:
        self.model = model
        self.host = host
        self.recorded_api = prompt.api
        self.messages = tuple(with_call_ids(prompt.messages, model))
        """The messages, in which every call and result has an id that the model accepts."""
        self.tools = tools
        """The function tools, as `chat.parse_tools` gives them."""
        self.headers: dict[str, str] = {}
        self.tool_names: dict[str, str] = {}
        self.was_cached = prompt.was_cached
        self.refused = refused
        """The settings and features that this model has refused before."""
        self.unsent: dict[str, Any] = {**prompt.parameters, **prompt.extras}
        self.unsent |= dict.fromkeys(self.unsent.keys() & refused)

    def take(self, name: str) -> Any:
        """Return a setting that the codec will send, or None if the prompt lacks it."""
        return None if self.unsent.get(name) is None else self.unsent.pop(name)

    def take_max_tokens(self) -> int | None:
        """Return the limit on the reply's length, under either name. 0 or -1 can mean no limit."""
        limits = self.take("max_completion_tokens"), self.take("max_tokens")
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def leave_out(self, what: str) -> None:
        """Report something that the request cannot hold, in a few words."""
        self.unsent[what] = None


def parse_extras(
    request: Mapping[str, Any], recorded: Collection[str], known: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Return the extras among a request's fields, or among those of the object at `prefix`.

    Only the `recorded` ones keep their value, because any other field may hold a credential, a
    live id or a hosted tool. The `known` ones are read elsewhere, or do not affect the answer.
    """
    return {
        prefix + name: value if name in recorded else None
        for name, value in request.items()
        if name not in known and is_given(value) and _FIELD_NAME.fullmatch(str(name))
    }


def set_field(body: dict[str, Any], path: str, value: object) -> None:
    """Set the field at a dotted path. An object is merged into one that is already there."""
    name, _, rest = path.partition(".")
    if rest:
        value = {rest: value}
    elif not (isinstance(value, dict) and isinstance(body.get(name), dict)):
        body[name] = value
        return
    body[name] = inner = dict(fields(body.get(name)))
    for key, item in value.items():
        set_field(inner, key, item)


def with_call_ids(messages: Sequence[Message], model: str = "") -> Iterator[Message]:
    """Yield the messages with an id that the model accepts on every tool call and result.

    A valid id is kept, since some models read it. Results without ids follow their calls' order.
    """
    accepted = next((ids for names, ids in _CALL_ID_PATTERNS if names.search(model.lower())), None)
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolRequest):
                call_id = part.id or f"call_{position}_{message.requests.index(part)}"
                if part.id is None:
                    call_id += f"_{index}" if call_id in unanswered else ""
                    unanswered.append(call_id)
            elif isinstance(part, ToolResult):
                call_id = part.id or (unanswered.pop(0) if unanswered else "")
            else:
                continue
            if accepted and not accepted.fullmatch(call_id):
                call_id = derive_id(call_id)[:_PORTABLE_ID_LENGTH]
            if call_id != part.id:
                parts[index] = replace(part, id=call_id)
                message = replace(message, parts=tuple(parts))
        yield message
