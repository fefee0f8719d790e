"""Token counts as OpenAI and Anthropic report them."""

from shadowloop.records.formats.values import count, fields
from shadowloop.records.messages import Usage


def read_usage(raw: object) -> Usage | None:
    """OpenAI counts cached tokens inside the input; Anthropic counts them beside it."""
    usage = fields(raw)
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    if input_tokens is None and output_tokens is None:
        return None

    details = fields(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    read_beside = count(usage.get("cache_read_input_tokens")) or 0
    written_beside = count(usage.get("cache_creation_input_tokens")) or 0
    # Gateways that put Anthropic behind OpenAI's names have already added the cache in.
    if input_tokens is not None and "prompt_tokens" not in usage:
        input_tokens += read_beside + written_beside
    read = count(details.get("cached_tokens")) or read_beside
    written = count(details.get("cache_write_tokens")) or written_beside

    output = fields(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    reasoning = count(output.get("reasoning_tokens", output.get("thinking_tokens")))
    if input_tokens is not None and output_tokens is not None and not read_beside + written_beside:
        # Gemini and xAI bill reasoning as output, but count it in the total alone.
        uncounted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if uncounted > 0 and reasoning in (None, uncounted):
            output_tokens, reasoning = output_tokens + uncounted, uncounted
    return Usage(input_tokens, output_tokens, read, written, reasoning)
