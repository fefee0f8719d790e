"""Counters for calls that repeat, or keep failing, without making progress.

The state is immutable and holds hashes, so it is cheap to keep from one run to the next.
"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from shadowloop.formats.values import is_mcp_error, parse_json
from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.runs import ToolCall
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.tool_calls import is_failure

ResultKind = Literal["answer", "failed work", "error", "pending", "transient error"]
"""The kind of a tool's result.

An "error" is a message in place of an answer, and rewording it is no progress. "failed work" is the
output of something that ran and failed, such as a test suite, and a change in it is progress.
"""

# A result's kind is read from this many characters at its start.
_HEAD_CHARS = 300
# A long failure is compared by this many characters at each end.
_EXCERPT_CHARS = 2_000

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

# A finding names at most this many tools.
_MAX_NAMES = 6


class CallDigest(NamedTuple):
    """One action, as hashes. An action is one call, or all the calls of one reply."""

    tools: tuple[str, ...]
    key: int
    """A hash of the tools and their arguments."""
    result: int | None = None
    """A hash of the result, or None while it is unknown."""
    kind: ResultKind = "answer"
    result_in_prompt: int | None = None
    """A hash of the result as the model saw it, which is the only form that a history holds."""
    is_masked: bool = False
    """Whether the arguments hold a mask that many values share."""

    def shows_progress_since(self, earlier: "CallDigest") -> bool:
        """Return whether this result is known to differ from an earlier one, and is no error."""
        is_known = self.result is not None and earlier.result is not None
        is_error = self.kind in ("error", "transient error")
        return (
            is_known and not is_error and earlier.result not in (self.result, self.result_in_prompt)
        )


class Streak(NamedTuple):
    """A sequence of actions that repeats with a period of `length`."""

    length: int
    equal: int
    """How many consecutive actions have equalled the one `length` places before them."""
    unchanged: int
    """How many of those have come since a result last showed progress."""


class LimitExceeded(NamedTuple):
    """A limit on repeats that has been exceeded. It becomes a `Finding` once its step is known."""

    rule: str
    detail: str
    only_warns: bool = False

    @property
    def stops(self) -> bool:
        """Whether it stops the run."""
        return self.rule == "repeated_call" and not self.only_warns


@record
class RepeatCounter:
    """A summary of the actions so far, whose size does not grow with their number."""

    recent: tuple[CallDigest, ...] = ()
    """The last few actions, newest first."""
    streaks: tuple[Streak, ...] = ()
    """One for each length of cycle that the newest action continues, the shortest first."""
    in_turn: int = 0
    """The actions since the user last spoke."""
    in_request: int = 0
    """The actions since the user last said something new."""

    def after(self, action: CallDigest | None, limits: Limits) -> "RepeatCounter":
        """Return the state after an action. Pass None for an action whose arguments are unknown."""
        if action is None:
            return RepeatCounter()
        streaks = []
        for length, earlier in enumerate(self.recent[: limits.max_cycle_length], start=1):
            if earlier.key == action.key:
                old = next((streak for streak in self.streaks if streak.length == length), None)
                equal, unchanged = (old.equal, old.unchanged) if old else (0, 0)
                has_progressed = action.shows_progress_since(earlier)
                streaks.append(Streak(length, equal + 1, 0 if has_progressed else unchanged + 1))
        recent = (action, *self.recent[: limits.max_cycle_length])
        return RepeatCounter(recent, tuple(streaks), self.in_turn + 1, self.in_request + 1)

    def in_new_turn(self, *, is_new_request: bool) -> "RepeatCounter":
        """Return the state after the user has spoken."""
        return replace(self, in_turn=0, in_request=0 if is_new_request else self.in_request)

    def excess(
        self, limits: Limits, *, is_retry_by_code: bool = False, is_duplicate: bool = False
    ) -> LimitExceeded | None:
        """Return the shortest cycle that the newest action takes past its limit, if any.

        Args:
            is_retry_by_code: Whether no model was asked since the previous action.
            is_duplicate: Whether the same reply has already made this call, so that no result has
                come between the two.
        """
        if limits.max_repeats is None:
            return None
        found = None
        for streak in self.streaks:
            if streak.equal >= streak.length:
                excess = self._check_streak(
                    streak, limits, limits.max_repeats, is_retry_by_code, is_duplicate
                )
                if excess and excess.stops:
                    return excess
                found = found or excess
        return found

    def _check_streak(
        self,
        streak: Streak,
        limits: Limits,
        max_repeats: int,
        is_retry_by_code: bool,
        is_duplicate: bool,
    ) -> LimitExceeded | None:
        length = streak.length
        unchanged = streak.unchanged // length + 1
        polls = min(streak.equal // length + 1, self.in_turn // length)
        cycle = self.recent[:length]
        # The newest action has no result yet, so the previous round's results are used.
        kinds = {action.kind for action in self.recent[1 : length + 1]}
        in_request = min(unchanged, self.in_request // length)
        # A user may ask the same thing again, and a call that works is then the right response.
        has_failed = not kinds <= {"answer", "pending"}
        stalled = in_request if has_failed else min(unchanged, self.in_turn // length)
        budget = _polling_budget(cycle, limits, max_repeats)
        max_polls = limits.max_polls and max(limits.max_polls, max_repeats)

        checks: list[tuple[int, int | None, str]]
        if budget is not None:
            checks = [(max(polls, in_request), budget, "same arguments")]
        elif is_retry_by_code and kinds != {"answer"}:
            checks = [(polls, max_polls, "same arguments")]
        else:
            is_waiting = not kinds.isdisjoint(("pending", "transient error"))
            allowed = _max_attempts(max_repeats) if is_waiting else max_repeats
            checks = [
                (stalled, allowed, "same arguments"),
                (polls, max_polls, "as a poll"),
                (in_request, max_polls, "same arguments"),
            ]
            if "error" in kinds:
                checks.append((unchanged, _max_attempts(max_repeats), "and keeps failing"))
        for times, limit, how in checks:
            if limit is not None and times > limit:
                detail = (
                    f"{_describe_cycle(cycle)} came {times} times running, {how} (limit {limit})"
                )
                # A reply may roll five dice, and equal masks may hide different values.
                is_batch = is_duplicate and budget is None and times <= (max_polls or times)
                is_unsure = is_batch or any(action.is_masked for action in cycle)
                return LimitExceeded("repeated_call", detail, only_warns=is_unsure)
        if budget is None and unchanged > max(max_repeats, stalled):
            detail = f"{_describe_cycle(cycle)} came {unchanged} times running, over several turns"
            return LimitExceeded("repeated_across_turns", detail)
        return None


@record
class FailedCall:
    """A call's arguments, as far as they are compared with those of other attempts."""

    tool: str
    words: frozenset[int]
    commands: frozenset[int]
    """Hashes of the arguments that have several words, as a command or a query has."""
    command_words: frozenset[int]

    @classmethod
    def of(cls, tool: str, arguments: str) -> "FailedCall":
        """Return the summary of a call."""
        commands = [
            text for text in _strings_in(parse_json(arguments), depth=4) if " " in text.strip()
        ]
        hashes = frozenset(map(hash, commands))
        return cls(tool, _word_hashes(arguments), hashes, _word_hashes(" ".join(commands)))

    def resembles(self, other: "FailedCall") -> bool:
        """Return whether two commands share at least half of the shorter one's words."""
        shared = len(self.command_words & other.command_words)
        shorter = min(len(self.command_words), len(other.command_words))
        return 0 < shorter <= 2 * shared


@record
class RepeatedFailures:
    """The last failed call, and how many consecutive steps have had the same failure."""

    last: FailedCall
    words: frozenset[int]
    """Hashes of the words in the failure."""
    times: int = 1
    variations: int = 0
    """How many of those steps varied the command of the step before."""

    def excess(self, tool: str, arguments: str, limits: Limits) -> LimitExceeded | None:
        """Return the limit that one more such call would exceed. A different approach exceeds none.

        Calls that differ in an id or a path are the items of a batch, of which many may fail. They
        get the same limit as polling.
        """
        if limits.max_repeats is None or tool != self.last.tool:
            return None
        is_varied = 2 * self.variations >= self.times
        limit = _max_attempts(limits.max_repeats) if is_varied else limits.max_polls
        if limit is None or self.times < limit or matches(tool, tuple(limits.polling)):
            return None
        if is_varied and not FailedCall.of(tool, arguments).resembles(self.last):
            return None
        detail = f"{tool} got the same failure {self.times} times running (limit {limit})"
        return LimitExceeded("repeated_call", detail)


def result_kind(result: str, failed: bool) -> ResultKind:
    """Return the kind of a result. `failed` is True if the tool raised or marked it as an error."""
    head = result[:_HEAD_CHARS].lower()
    if not failed and _PENDING_STATUS.search(head):
        return "pending"
    if failed or _reads_as_error(result, head):
        if _TRANSIENT.search(head):
            return "transient error"
        return "failed work" if not failed and _COUNT_OF_FAILURES.match(head) else "error"
    ends = head if len(result) <= _HEAD_CHARS else f"{head}\n{result[-_HEAD_CHARS:].lower()}"
    if _FAILURE_WORD.search(ends) and _FAILED_COMMAND.search(ends):
        return "failed work"
    return "pending" if _PENDING.match(head) else "answer"


def after_failure(
    earlier: RepeatedFailures | None, attempt: FailedCall, failure: str
) -> RepeatedFailures:
    """Return the state after a failed call. A failure that only quotes its call is the same one."""
    words = _word_hashes(failure)
    if earlier is None or earlier.last.tool != attempt.tool:
        return RepeatedFailures(attempt, words)
    if not words ^ earlier.words <= attempt.words | earlier.last.words:
        return RepeatedFailures(attempt, words)
    is_varied = attempt.commands != earlier.last.commands and attempt.resembles(earlier.last)
    variations = earlier.variations + is_varied
    return RepeatedFailures(attempt, words, earlier.times + 1, variations)


def _word_hashes(text: str) -> frozenset[int]:
    """Return hashes of the words in arguments or a failure, without times and request ids."""
    excerpt = (
        text
        if len(text) <= 2 * _EXCERPT_CHARS
        else f"{text[:_EXCERPT_CHARS]} {text[-_EXCERPT_CHARS:]}"
    )
    plain = _VOLATILE.sub(" ", _ESCAPE.sub(" ", excerpt).lower())
    return frozenset(map(hash, _WORD.findall(plain)))


def _reads_as_error(result: str, head: str) -> bool:
    if is_failure(ToolCall(None, "", None, result)) or is_mcp_error(result):
        return True
    is_json = head.lstrip().startswith(("{", "["))
    return not is_json and _REFUSAL.search(_FIRST_SENTENCE.split(head, 1)[0]) is not None


def _max_attempts(max_repeats: int) -> int:
    """Return how often a call may come when trying again is reasonable."""
    return 2 * max_repeats - 1


def _polling_budget(cycle: tuple[CallDigest, ...], limits: Limits, max_repeats: int) -> int | None:
    """Return the largest limit among the tools of a cycle, if `polling` names any of them."""
    if not limits.polling:
        return None
    budgets = [
        next((budget for glob, budget in limits.polling.items() if fnmatchcase(tool, glob)), None)
        for action in cycle
        for tool in action.tools
    ]
    return max(budget or max_repeats for budget in budgets) if any(budgets) else None


def _describe_cycle(cycle: tuple[CallDigest, ...]) -> str:
    """Return a cycle as a finding words it."""
    names = [
        action.tools[0] if len(action.tools) == 1 else f"a set of {len(action.tools)} calls"
        for action in reversed(cycle)
    ]
    if len(names) == 1:
        return names[0]
    rest = [f"{len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else []
    return f"the cycle {' > '.join(names[:_MAX_NAMES] + rest)}"


def _strings_in(value: object, depth: int) -> list[str]:
    if isinstance(value, str):
        return [value]
    if depth == 0 or not isinstance(value, (dict, list)):
        return []
    inner = value.values() if isinstance(value, dict) else value
    texts = [text for item in inner for text in _strings_in(item, depth - 1)]
    # A list of strings is how many tools take a command.
    return [" ".join(texts)] if isinstance(value, list) else texts
