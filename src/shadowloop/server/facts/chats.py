"""An imported chat in the form that is the same for every API and log, and its fact.

Its fact has the kind `transcript`. A plain transcript is stored as it came, and any other chat with
its messages as the GenAI conventions spell them. Only the second kind has a `revision`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from shadowloop.formats import apis, genai
from shadowloop.formats import chat as chat_api
from shadowloop.formats.usage import read_usage, usage_attributes
from shadowloop.records.attributes import CONVERSATION
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Api, Message, Part, Usage
from shadowloop.records.runs import Source
from shadowloop.server.config.store import MAX_MESSAGES
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.facts.transcripts import Transcript, TranscriptMessage

DEFAULT_AGENT = "default"

NO_SYSTEM_PROMPT = "the file does not hold the system prompt"
PARTIAL_LOG = "the log lacks the system prompt or the tools that the model was offered"

_OWN_FIELDS = ("version", "case", "trial", "success", "source", "labels")
_REQUEST_FIELDS = ("model", "tools", "parameters", "extras", "gap")
_ENTRY_FIELDS = ("model", "finish_reason", "error", "gap", "origin", "is_share")


@dataclass(slots=True)
class ChatEntry:
    """One message of a chat, with what is known of the model call that wrote it."""

    message: Message
    time_ns: int | None = None
    """When the message was complete."""
    model: str | None = None
    usage: Usage | None = None
    finish_reason: str | None = None
    error: str | None = None
    gap: str | None = None
    """Why the prompts from here on are not known in full."""
    origin: Literal["model", "application", "copied"] = "model"
    """Only a model's own message is a step. A copied one belongs to another run."""
    key: str | None = None
    """An id that this model call also has in the other logs that repeat it."""
    is_share: bool | None = None
    """Whether `usage` is its estimated share of a total for several steps."""

    @property
    def is_step(self) -> bool:
        return self.message.role == "assistant" and self.origin == "model"


@dataclass(slots=True)
class Chat:
    """The messages that make one run, and the request that they were sent in."""

    key: str | bytes = ""
    """What makes it the same chat when it is imported again, even if it has grown."""
    entries: list[ChatEntry] = field(default_factory=list)

    model: str | None = None
    system: tuple[Part, ...] = ()
    tools: Sequence[dict[str, Any]] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    api: Api | None = None
    gap: str | None = None
    """Why none of its prompts is known in full."""

    agent: str | None = None
    """The name that the file gives the agent, which `--agent` does not replace."""
    program: str | None = None
    """The program that wrote the log, which names the agent unless `--agent` does."""
    is_sub_agent: bool = False
    parent_key: str | bytes | None = None
    conversation: str | None = None
    version: str | None = None
    case: str | None = None
    trial: int | None = None
    success: bool | None = None
    source: Source | None = None
    labels: Mapping[str, str | None] | None = None

    def as_fact(self, agent: str | None, position: int) -> Fact:
        """Return its fact. `agent` is the option, and `position` keeps the order of the import."""
        if len(self.entries) > MAX_MESSAGES:
            raise InputError(f"the chat has over {MAX_MESSAGES:,} messages")
        name = (agent or self.program) if self.program else (self.agent or agent)
        name = name or DEFAULT_AGENT
        document = {key: getattr(self, key) for key in (*_OWN_FIELDS, *_REQUEST_FIELDS)} | {
            CONVERSATION: self.conversation,
            "system": [genai.dump_part(part) for part in self.system],
            "messages": [_dump_entry(entry) for entry in self.entries],
        }
        body = orjson.dumps(_given(document))
        envelope = {
            "agent": self.agent or name + "-subagent" * self.is_sub_agent,
            "revision": [max((entry.time_ns or 0 for entry in self.entries), default=0), len(body)],
            "api": self.api,
            "parent": self.parent_key and derive_id(self.parent_key, name),
            "steps": {
                derive_id(entry.key, name): index
                for index, entry in enumerate(self.entries)
                if entry.key and entry.is_step
            },
        }
        run_id = derive_id(self.key, name)
        return Fact(
            "transcript", run_id, run_id, position, split_body(body), orjson.dumps(envelope)
        )


def revision_of(envelope: bytes) -> list[int]:
    """Return a value that is greater for a later state of the same chat."""
    return orjson.loads(envelope).get("revision", []) if b"revision" in envelope else []


def read_chat(fact: Fact) -> Chat:
    """Return the chat in a fact. Its agent and its parent are in the fact's envelope."""
    document, envelope = orjson.loads(fact.body), orjson.loads(fact.envelope)
    if "revision" not in envelope:
        transcript = Transcript.model_validate(document)
        entries = [entry_of(chat_api.parse_message(one), one) for one in transcript.messages]
        tools = chat_api.parse_tools(transcript.tools)
        return with_fields_of(transcript, Chat("", entries, transcript.model, tools=tools))

    entries = [
        ChatEntry(
            genai.parse_message(entry),
            entry.get("timestamp"),
            usage=read_usage(entry["usage"]) if "usage" in entry else None,
            **{key: entry[key] for key in _ENTRY_FIELDS if key in entry},
        )
        for entry in document["messages"]
    ]
    for index in envelope.get("copied", ()):
        entries[index].origin = "copied"
    return Chat(
        entries=entries,
        system=genai.parse_parts(document.get("system")),
        api=envelope["api"],
        conversation=document.get(CONVERSATION),
        **{key: document[key] for key in (*_OWN_FIELDS, *_REQUEST_FIELDS) if key in document},
    )


def entry_of(message: Message, written: TranscriptMessage) -> ChatEntry:
    """Return a message with the time and the usage that a transcript has beside it."""
    usage = apis.usage_in({"usage": written.usage}) if written.usage else None
    return ChatEntry(message, written.time_ns, usage=usage, finish_reason=written.finish_reason)


def with_fields_of(transcript: Transcript, chat: Chat) -> Chat:
    """Give a chat the agent, the case and the other keys that describe a transcript's run."""
    for key in ("agent", *_OWN_FIELDS):
        setattr(chat, key, getattr(transcript, key))
    return chat


def _dump_entry(entry: ChatEntry) -> dict[str, Any]:
    known = {key: getattr(entry, key) for key in _ENTRY_FIELDS} | {
        "origin": None if entry.origin == "model" else entry.origin,
        "timestamp": entry.time_ns,
        "usage": usage_attributes(entry.usage) or None,
    }
    return genai.dump_message(entry.message) | _given(known)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
