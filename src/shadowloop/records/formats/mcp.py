"""The results of MCP tools."""

from shadowloop.records.formats.values import parse_json

_WRAPPERS = ("result", "response", "output", "value", "text")
_DEEPEST_WRAPPING = 6


def is_mcp_error(text: str) -> bool:
    """An MCP server reports a failure inside its result, which frameworks then wrap in theirs."""
    if "isError" not in text:
        return False
    result: object = text
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(result, str):
            result = parse_json(result)
        elif isinstance(result, dict) and "isError" not in result:
            result = next((result[key] for key in _WRAPPERS if key in result), None)
        else:
            break
    return isinstance(result, dict) and result.get("isError") is True
