"""Tell from its finish reason that a reply is not all that the model had to say."""

from shadowloop.records.runs import Finding, Step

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


def finish_rule(finish_reason: str | None) -> str | None:
    """Return `truncated_reply`, `filtered_reply`, or None for a reply that ended as it should."""
    return _REASONS.get((finish_reason or "").lower().replace("-", "_"))


def unfinished_reply(step: Step) -> Finding | None:
    rule = finish_rule(step.finish_reason)
    if rule is None:
        return None
    return Finding(step.number, rule, f"{_DETAILS[rule]} (finish reason {step.finish_reason})")
