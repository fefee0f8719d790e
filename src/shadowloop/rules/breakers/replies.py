"""The breaker rules on a model's reply: its context window, its finish reason and repeated text.

No description quotes the text, since findings are kept even where content is not.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, PromptView
from shadowloop.records.runs import Finding, Step
from shadowloop.rules.breakers.call_loops import since_last_reply

# No chat model has a smaller window, so a context that is safe in this one needs no look-up.
_MIN_WINDOW_TOKENS = 4_000

_TRUNCATED, _FILTERED = "truncated_reply", "filtered_reply"
_DETAILS = {
    _TRUNCATED: "the reply was cut off",
    _FILTERED: "the provider filtered or refused the reply",
}

_REASONS = {
    "length": _TRUNCATED,  # OpenAI chat, the GenAI conventions
    "max_output_tokens": _TRUNCATED,  # OpenAI Responses
    "max_tokens": _TRUNCATED,  # Anthropic, Gemini, Bedrock
    "model_context_window_exceeded": _TRUNCATED,  # Anthropic
    "content_filter": _FILTERED,  # OpenAI, the GenAI conventions
    "refusal": _FILTERED,  # Anthropic
    "content_filtered": _FILTERED,  # Bedrock
    "guardrail_intervened": _FILTERED,  # Bedrock
    "safety": _FILTERED,  # Gemini
    "recitation": _FILTERED,  # Gemini
    "prohibited_content": _FILTERED,  # Gemini
}

# Shorter texts, such as "One moment." and a classifier's label, recur in healthy runs.
_MIN_TEXT_CHARS = 50
# A repeated passage counts once all its rounds together are this long.
_MIN_REPETITION_CHARS = 500
# With fewer rounds, `_periodic_places` could step over a repeated passage.
_MIN_ROUNDS = 4


class _ContextWindow(NamedTuple):
    tokens: int | None = None
    can_be_larger: bool = False
    """Whether the model has a price for prompts beyond `tokens`, so that some users have more."""


@record
class RepeatedText:
    """Counts consecutive steps that give the same reply to the same user message."""

    text: int | None = None
    """A hash of the last reply."""
    times: int = 0
    user_hash: int | None = None
    """A hash of what the user said before it."""

    def after(self, decision: Message, prompt: PromptView) -> "RepeatedText":
        """Return the state after a step.

        A step that calls tools is checked by its calls instead.
        """
        text = "" if decision.requests else " ".join(decision.text.split())
        if len(text) < _MIN_TEXT_CHARS:
            return RepeatedText()
        texts = tuple([message.text for message in since_last_reply(prompt) if message.opens_turn])
        user_hash = hash(texts) if texts else self.user_hash
        is_same = (hash(text), user_hash) == (self.text, self.user_hash)
        return RepeatedText(hash(text), self.times + 1 if is_same else 1, user_hash)

    def excess(self, limits: Limits) -> str | None:
        """Describe the repetition if it exceeds the limit."""
        allowed = limits.max_text_repeats
        if allowed is None or self.times <= allowed:
            return None
        return f"the same text came in {self.times} steps running (limit {allowed})"


def describe_repeated_passage(reply: str, limits: Limits) -> str | None:
    """Describe a passage that one reply holds back to back more often than it may.

    Closed code blocks, and passages without a letter, are data or layout and do not count.
    """
    if limits.max_text_repeats is None or len(reply) < _MIN_REPETITION_CHARS:
        return None
    allowed = max(limits.max_text_repeats, _MIN_ROUNDS - 1)
    for prose in _outside_code(reply):
        text = " ".join(prose.split()) + " "  # The last round then ends as the others do.
        for start, period in _periodic_places(text):
            if not any(character.isalpha() for character in text[start : start + period]):
                continue
            rounds = _repeating_length(text, start, period) // period
            if rounds > allowed and rounds * period >= _MIN_REPETITION_CHARS:
                return (
                    f"a passage of {period:,} characters came {rounds:,} times running "
                    f"in one reply (limit {allowed})"
                )
    return None


def describe_window_share(step: Step, limits: Limits) -> str | None:
    """Describe a context that fills more of the window than is allowed.

    An unknown window gives None.
    """
    context, share = step.context_tokens, limits.max_context_share
    if not context or share is None:
        return None
    if limits.context_window_tokens is None and context / _MIN_WINDOW_TOKENS <= share:
        return None
    window = window_of(step, limits)
    if not window or context / window <= share:
        return None
    return (
        f"the context fills {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def describe_full_window(step: Step, first_context: int, limits: Limits) -> str | None:
    """Describe a context that has grown to the end of the window since `first_context`.

    A run that began there did not run away, so a long conversation is not stopped turn after turn.
    """
    context, share = step.context_tokens, limits.stop_context_share
    if not context or share is None:
        return None
    window = limits.context_window_tokens
    if window is None and step.model and context / _MIN_WINDOW_TOKENS > share:
        known = _known_window(step.model)
        window = None if known.can_be_larger else known.tokens
    if not window or not first_context / window <= share < context / window:
        return None
    return (
        f"the context grew to {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def window_of(step: Step, limits: Limits) -> int | None:
    """Return the size in tokens of a step's context window, or None if it is unknown."""
    # A tool's own prompt may well go to another model than the one that the override describes.
    given = None if step.in_tool else limits.context_window_tokens
    return given or (_known_window(step.model).tokens if step.model else None)


def finish_rule(finish_reason: str | None) -> str | None:
    """Return `truncated_reply`, `filtered_reply`, or None for a reply that ended as it should."""
    return _REASONS.get((finish_reason or "").lower().replace("-", "_"))


def unfinished_reply(step: Step) -> Finding | None:
    """Return a finding if a step's reply was cut off or filtered."""
    rule = finish_rule(step.finish_reason)
    if rule is None:
        return None
    return Finding(step.number, rule, f"{_DETAILS[rule]} (finish reason {step.finish_reason})")


@lru_cache(maxsize=1024)
def _known_window(model: str) -> _ContextWindow:
    # The import is late because it loads pydantic, an HTTP client and every price.
    import genai_prices

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model)
    except LookupError:
        return _ContextWindow()
    tokens = found.model.context_window
    tiers = getattr(vars(found.model_price).get("input_mtok"), "tiers", ())
    return _ContextWindow(
        tokens, tokens is not None and any(tier.start >= tokens for tier in tiers)
    )


def _outside_code(reply: str) -> list[str]:
    """Return the text outside closed code blocks.

    An unclosed block is kept, because a model that repeats itself is cut off inside it.
    """
    pieces = reply.split("```")
    unclosed = pieces[-1:] if len(pieces) % 2 == 0 else []
    return pieces[::2] + unclosed


def _periodic_places(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the period of places at which the text repeats back to back.

    A sample at least as long as a passage next occurs exactly one round later. Doubling the
    sample's size finds passages of any length with a few searches, whereas trying every length is
    quadratic.
    """
    size = _MIN_REPETITION_CHARS // _MIN_ROUNDS
    while 2 * size <= len(text):
        for start in range(0, len(text) - size, size // 2):
            again = text.find(text[start : start + size], start + 1, start + 2 * size)
            if again != -1:
                yield start, again - start
        size *= 2


def _repeating_length(text: str, start: int, period: int) -> int:
    """Return the length of the text around `start` that repeats with this period."""
    end = start + period
    while end < len(text) and text[end] == text[end - period]:
        end += 1
    while start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return end - start
