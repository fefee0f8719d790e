"""Tell from its finish reason that a reply is not all that the model had to say."""

from shadowloop.records.runs import Finding, Step

_TRUNCATED = ("truncated_reply", "the reply was cut off")
_FILTERED = ("filtered_reply", "the provider filtered or refused the reply")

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


def unfinished_reply(step: Step) -> Finding | None:
    known = _REASONS.get((step.finish_reason or "").lower().replace("-", "_"))
    if known is None:
        return None
    rule, what = known
    return Finding(step.number, rule, f"{what} (finish reason {step.finish_reason})")
