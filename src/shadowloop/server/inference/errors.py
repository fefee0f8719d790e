"""Finds an `error_pattern` for the errors that tools return as if they were results."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shadowloop.formats.values import is_mcp_error
from shadowloop.records.settings import compiled
from shadowloop.rules.comparison.arguments import name_words
from shadowloop.server.inference.traffic import SampledCall, Traffic, is_fit_to_write

# The start of a JSON object or a Python dict, up to one of its own keys. Nested keys do not match.
_KEY = r"""^\s*\{(?:[^{}\[\]]*,)?\s*["']"""
_IS = r"""["']\s*:\s*"""
_SOMETHING = r"""(?:["'][^"']|\{\s*["']|[tT]rue|[1-9])"""
_SHAPES = (
    r"^Error:",
    r"^Error\b",
    r"^\w+(?:Error|Exception)(?::|\()",
    r"^Traceback \(most recent call last\)",
    r"^\W{0,3}(?i:error|exception|failed|failure|fatal)\s*[:\]!-]",
    r"^(?i:an? (?:unexpected )?error (?:has )?occurred)",
    r"^(?i:tool (?:execution |call )?(?:error|failed))",
    r"^(?i:(?:failed|unable) to|could not|cannot) ",
    r"^(?i:invalid \w+|permission denied|access denied|unauthori[sz]ed\b|forbidden\b)",
    r"^[\w #'-]{0,60}(?i:not found|does not exist|timed out)\.?$",
    r"^HTTP [45]\d\d\b",
    r"^<(?:tool_use_)?error>",
    _KEY + "(?i:error(?:_?message|_?code)?)" + _IS + _SOMETHING,
    _KEY + "errors" + _IS + r"""\[\s*["'{]""",
    _KEY + "(?:ok|success)" + _IS + "[fF]alse",
    _KEY + "status" + _IS + """["'](?i:error)["']""",
    _KEY + "(?:status|status_?[cC]ode)" + _IS + r"[45]\d\d\b",
)
# This can also be the state of the thing that a read looked up, such as a payment.
_FAILED_STATUS = _KEY + "status" + _IS + """["'](?i:failed|failure)["']"""
_NO_ERROR = re.compile(
    r"\W*(?:errors?|failed|failures?)\W+(?:(?:0|none|null|false|no errors?)\s*(?:$|[,.;\n])"
    r"|(?:rate|count|budget|log|report|handling|codes|messages)\b)"
    r"""|\W*error(?:_?code|_?message)?["']\s*:\s*["'](?:0|none|null|ok|success|no error)["']""",
    re.IGNORECASE,
)
_RETURNS_ERRORS = frozenset(["log", "logs", "error", "errors", "exception", "exceptions", "grep"])
# A code or a lower-case label, as in "E_DENIED:" or "[rejected]". Nobody's name is written so.
_LABEL = re.compile(r"\[?(?:[A-Z][A-Z_]{1,29}|[a-z][a-z_]{1,29})(?:[:\]]|(?<=[A-Z_])(?=[ \d-]))")
_MIN_CONVERSATIONS = 3
_MAX_ERROR_CHARS = 2000


class ErrorPattern(NamedTuple):
    """A pattern for `error_pattern`, and the evidence for it."""

    pattern: str | None
    matched: int
    """How many errors it finds that were not marked as failed."""
    unmatched: int
    """How many such errors are left, because their pattern also matches a good result."""
    results: int


def infer_error_pattern(traffic: Traffic, reads: Collection[str]) -> ErrorPattern:
    """Return a pattern that finds the unmarked errors in the sample, and no other result."""
    answered = [made for calls in traffic.conversations for made in calls if made.call.result]
    failed: list[SampledCall] = []
    unmarked: list[SampledCall] = []
    for made in answered:
        is_marked = made.call.failed or is_mcp_error(made.call.result or "")
        (failed if is_marked else unmarked).append(made)

    shapes = [*_SHAPES, _FAILED_STATUS, *_labels(failed)]
    any_shape = compiled("|".join(shapes))
    errors: dict[str, set[int]] = {shape: set() for shape in shapes}
    unusable = set()
    for index, made in enumerate(unmarked):
        result = made.call.result or ""
        for shape in shapes if any_shape.is_in(result) else ():
            if not compiled(shape).is_in(result):
                continue
            if _is_good(made, shape, is_read=made.call.tool in reads):
                unusable.add(shape)
            else:
                errors[shape].add(index)

    chosen: list[str] = []
    matched: set[int] = set()
    for shape in sorted(shapes, key=lambda shape: -len(errors[shape])):
        if shape not in unusable and errors[shape] - matched:
            chosen.append(shape)
            matched |= errors[shape]
    unmatched = set().union(*errors.values()) - matched
    return ErrorPattern("|".join(chosen) or None, len(matched), len(unmatched), len(answered))


def mark_errors(traffic: Traffic, pattern: str) -> None:
    """Mark the calls that a pattern matches as failed, as assembly will."""
    for calls in traffic.conversations:
        for made in calls:
            if made.call.result and compiled(pattern).is_in(made.call.result):
                made.call = replace(made.call, failed=True)


def _is_good(made: SampledCall, shape: str, *, is_read: bool) -> bool:
    """Return whether a result that has an error's shape is what the call was meant to return."""
    result = made.call.result or ""
    if _NO_ERROR.match(result):
        return True
    if not is_read or result.startswith("Traceback"):
        return False
    is_document = len(result) > _MAX_ERROR_CHARS or result.count("\n") > 10
    returns_errors = not _RETURNS_ERRORS.isdisjoint(name_words(made.call.tool))
    return is_document or returns_errors or shape == _FAILED_STATUS


def _labels(failed: Sequence[SampledCall]) -> Iterator[str]:
    """Yield a pattern for each label with which failed calls begin in several conversations."""
    conversations = defaultdict(set)
    for made in failed:
        label = _LABEL.match(made.call.result or "")
        # A label that repeats an argument is the user's value.
        if label and label[0].strip("[]:").lower() not in (made.call.arguments or "").lower():
            conversations[label[0]].add(made.run.conversation_key)
    commonest = sorted(conversations, key=lambda label: (-len(conversations[label]), label))
    for name in commonest[:10]:
        if len(conversations[name]) >= _MIN_CONVERSATIONS and is_fit_to_write(name):
            yield "^" + re.escape(name) + ("" if name[-1] in ":]" else r"[ \d-]")
