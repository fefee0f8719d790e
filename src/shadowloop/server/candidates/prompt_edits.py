"""A candidate's changes to the recorded instructions: replaced, appended to, or written anew."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from shadowloop.formats.requests import SYSTEM_ROLES
from shadowloop.records.messages import Message, Prompt, Text
from shadowloop.server.config.candidates import Candidate, Replacement

NOT_FOUND = "the text to replace is not in the recorded system prompt"

_MAX_QUOTED = 60


class TextNotFound(Exception):
    """The text that a candidate replaces is not in a prompt, so the edit would change nothing."""


def instructions_of(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Return the system and developer messages that a prompt opens with."""
    return tuple(itertools.takewhile(lambda message: message.role in SYSTEM_ROLES, messages))


def edit_prompt(prompt: Prompt, candidate: Candidate) -> Prompt:
    """Return the prompt that the candidate is asked. Raises `TextNotFound`.

    An edit keeps every message and every block in its place, and so the cache points too.
    """
    if candidate.system_prompt is not None:
        rest = prompt.messages[len(instructions_of(prompt.messages)) :]
        system = Message("system", (Text(candidate.system_prompt),))
        return replace(prompt, messages=(system, *rest), instructions=1)
    for replacement in candidate.replace_in_prompt:
        messages = tuple(_replaced(message, replacement) for message in prompt.messages)
        if messages == prompt.messages:
            raise TextNotFound(f"{NOT_FOUND}: {replacement.old[:_MAX_QUOTED]!r}")
        prompt = replace(prompt, messages=messages)
    return _appended(prompt, candidate.append_to_prompt) if candidate.append_to_prompt else prompt


def fits(prompt: Prompt | None, candidate: Candidate) -> bool:
    """Return whether a prompt has all the texts that the candidate replaces."""
    try:
        return prompt is not None and bool(edit_prompt(prompt, candidate))
    except TextNotFound:
        return False


def _replaced(message: Message, replacement: Replacement) -> Message:
    if message.role not in SYSTEM_ROLES:
        return message
    parts = (
        replace(part, content=part.content.replace(replacement.old, replacement.new))
        if isinstance(part, Text)
        else part
        for part in message.parts
    )
    return replace(message, parts=tuple(parts))


def _appended(prompt: Prompt, text: str) -> Prompt:
    """Return the prompt with a paragraph added to its instructions, which it may lack."""
    messages, count = prompt.messages, len(instructions_of(prompt.messages))
    if not count:
        system = Message("system", (Text(text),))
        return replace(prompt, messages=(system, *messages), instructions=1)
    parts = messages[count - 1].parts
    if parts and isinstance(end := parts[-1], Text):
        parts = (*parts[:-1], replace(end, content=f"{end.content}\n\n{text}"))
    else:
        parts = (*parts, Text(text))
    last = replace(messages[count - 1], parts=parts)
    return replace(prompt, messages=(*messages[: count - 1], last, *messages[count:]))
