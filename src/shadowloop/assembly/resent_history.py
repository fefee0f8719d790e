"""Responses API calls whose spans do not say whether the provider kept part of the history.

A client either sends the history again or leaves it on the server. So a prompt is taken as whole
when it repeats the model's earlier replies, and its text accounts for the tokens that were billed.
"""

from collections.abc import Sequence
from dataclasses import replace

from shadowloop.assembly.dialects.genai_content import HISTORY_UNSAID
from shadowloop.records.messages import Prompt, estimate_text_tokens, estimate_tokens
from shadowloop.records.runs import Step

# How far a provider's count may lie above our estimate of the same text.
_ESTIMATE_FACTOR = 1.5
_FRAMING_TOKENS = 64


def with_whole_prompts(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A prompt that holds no reply yet is whole if a later whole one begins with it."""
    judged = []
    later: Prompt | None = None
    for step in reversed(steps):
        prompt = step.prompt
        if prompt and prompt.gap == HISTORY_UNSAID and _is_whole(step, prompt, later):
            later = replace(prompt, gap=None)
            step = replace(step, prompt=later)
        judged.append(step)
    return tuple(reversed(judged))


def accounts_for_its_tokens(step: Step, prompt: Prompt) -> bool:
    billed = step.usage.input_tokens if step.usage else None
    estimated = estimate_tokens(prompt.messages) + estimate_text_tokens(prompt.tools)
    return billed is not None and billed <= estimated * _ESTIMATE_FACTOR + _FRAMING_TOKENS


def _is_whole(step: Step, prompt: Prompt, later: Prompt | None) -> bool:
    if not accounts_for_its_tokens(step, prompt):
        return False
    if any(message.role == "assistant" for message in prompt.messages):
        return True
    return later is not None and later.messages[: len(prompt.messages)] == prompt.messages
