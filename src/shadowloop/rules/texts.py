"""Compare two replies without a model: they are the same, different or unknown."""

import json
import re
from typing import Any

from shadowloop.records.config import Agent
from shadowloop.rules.arguments import parse_json
from shadowloop.rules.fields import FieldComparer, is_sentence
from shadowloop.rules.prose import (
    SAME,
    UNKNOWN,
    TextComparison,
    compare_prose,
    is_refusal,
    normalize_prose,
)

__all__ = ["TextComparison", "compare_texts", "is_refusal", "normalize"]

_FIELDS = FieldComparer("reply", Agent(), is_reply=True)
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)


def normalize(text: str) -> str:
    """Return the form in which two texts are equal exactly when they are the same."""
    value = _structure(text)
    if value is None:
        return normalize_prose(text)
    try:
        return json.dumps(_with_normal_prose(value), sort_keys=True)
    except RecursionError:
        return text


def compare_texts(reference: str, candidate: str) -> TextComparison:
    """Compare two replies: JSON field by field, and anything else as prose."""
    if reference == candidate or normalize(reference) == normalize(candidate):
        return SAME
    theirs, ours = (_structure(_unfenced(text)) for text in (reference, candidate))
    if theirs is not None and ours is not None:
        return _compare_fields(theirs, ours)
    if theirs is None and ours is None:
        return compare_prose(reference, candidate)
    prose = reference if theirs is None else candidate
    reason = "refusal" if is_refusal(prose) else "format" if prose.strip() else "empty"
    return TextComparison(True, reason)


def _compare_fields(theirs: Any, ours: Any) -> TextComparison:
    try:
        firm = [each for each in _FIELDS.differences(theirs, ours) if each.differs]
    except RecursionError:
        return UNKNOWN
    direction = sum({each.direction for each in firm})
    return TextComparison(True, "field", direction) if firm else UNKNOWN


def _with_normal_prose(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_normal_prose(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_normal_prose(inner) for inner in value]
    return normalize_prose(value) if isinstance(value, str) and is_sentence(value) else value


def _structure(text: str) -> Any:
    """Return the JSON object or array that `text` is, or None."""
    text = text.strip()
    try:
        return parse_json(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _unfenced(text: str) -> str:
    text = text.strip()
    fence = _FENCE.match(text)
    return text[fence.end() :].removesuffix("```") if fence else text
