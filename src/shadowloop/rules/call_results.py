"""Read a tool's result for the breakers: whether it failed, and whether it asks to try later."""

import re
from typing import Literal

from shadowloop.records.formats.mcp import is_mcp_error
from shadowloop.records.runs import ToolCall
from shadowloop.rules.assertions.results import is_failure

ResultKind = Literal["answer", "failed work", "error", "pending", "transient error"]
"""What a result says.

An "error" is a message in place of an answer, and says nothing new when it is reworded. "failed
work" is the output of something that ran and failed, such as a test suite. A change in it is news.
"""

_HEAD = 300  # characters in which a result says what it is
_EXCERPT = 2_000  # characters that are compared at each end of a long failure

_REFUSAL = re.compile(
    r"\b(?:(?:was|were|is|been|access|permission|request|call) (?:rejected|denied|refused|blocked)"
    r"|not (?:allowed|permitted|authori[sz]ed))\b"
    r"|^\W*(?:rejected|denied|refused|blocked|forbidden|unauthori[sz]ed|invalid|fatal)\b"
)
_FIRST_SENTENCE = re.compile(r"\n|[.!?]\s")
_COUNT_OF_FAILURES = re.compile(r'\W*\d+ (?:\w+ )?(?:failed|errors?)\b|.*"errors":\s*[\d\[]', re.S)
_FAILED_COMMAND = re.compile(
    r"(?:return|exit)(?:ed with)?[ _]?(?:code|status)\W{1,4}[1-9]|command not found"
    r"|no such file or directory|permission denied|^(?:npm err|e: |fatal:|traceback \()"
    r"|^[\w.]{0,60}(?:error|exception):|\*\*\* .{0,80}error \d",
    re.MULTILINE,
)
_FAILURE_WORD = re.compile(
    r"err|fail|code|status|exception|not found|no such|denied|fatal|e: |trace"
)
_TRANSIENT = re.compile(
    r"time[ _-]?out|timed[ _]out|deadline[ _]?exceeded|rate[ _-]?limit|too many requests|throttl"
    r"|overloaded|temporar|(?:service|server|tool) ?(?:is )?(?:unavailable|busy)|bad gateway"
    r"|connection ?(?:was )?(?:reset|refused|aborted|closed|lost|error)|econn"
    r"|not ready|still (?:running|pending|processing)|in progress"
    r"|again (?:later|in|shortly)|retry (?:later|after|in)|\b(?:429|50[0234]|529)\b"
)
_PENDING = re.compile(
    r"^\W*(?:[\w#-]+\W+){0,4}?(?:pending|queued|running|processing|in[ _-]progress|not ready)\b"
)
_PENDING_STATUS = re.compile(
    r"""["'](?:status|state)["']:\s*["'](?:pending|queued|running|processing|in[ _-]progress)"""
)
# Times, durations, addresses and request ids differ between two failures that are the same.
_VOLATILE = re.compile(
    r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b\d+(?:\.\d+)? ?(?:ms|s|sec|seconds)\b"
    r"|\b0x[0-9a-f]+|\b[0-9a-f-]{8,}\b|\b(?:attempt|try|pid|request[ _]?id)\W{1,4}\w+"
)
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\[nrt]")


def result_kind(result: str, failed: bool) -> ResultKind:
    """Return what a result says. `failed` is true if the tool raised or marked it as an error."""
    head = result[:_HEAD].lower()
    if not failed and _PENDING_STATUS.search(head):
        return "pending"
    if failed or _reads_as_error(result, head):
        if _TRANSIENT.search(head):
            return "transient error"
        return "failed work" if not failed and _COUNT_OF_FAILURES.match(head) else "error"
    ends = head if len(result) <= _HEAD else f"{head}\n{result[-_HEAD:].lower()}"
    if _FAILURE_WORD.search(ends) and _FAILED_COMMAND.search(ends):
        return "failed work"
    return "pending" if _PENDING.match(head) else "answer"


def words_of(text: str) -> frozenset[int]:
    """Return hashes of the words in a call's arguments or failure, less times and request ids."""
    excerpt = text if len(text) <= 2 * _EXCERPT else f"{text[:_EXCERPT]} {text[-_EXCERPT:]}"
    plain = _VOLATILE.sub(" ", _ESCAPE.sub(" ", excerpt).lower())
    return frozenset(map(hash, _WORD.findall(plain)))


def _reads_as_error(result: str, head: str) -> bool:
    if is_failure(ToolCall(None, "", None, result)) or is_mcp_error(result):
        return True
    is_json = head.lstrip().startswith(("{", "["))
    return not is_json and _REFUSAL.search(_FIRST_SENTENCE.split(head, 1)[0]) is not None
