"""Counting of calls that repeat, or keep failing, without getting anywhere."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from shadowloop.formats.values import is_mcp_error, parse_json
from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.runs import ToolCall
from shadowloop.rules.assertions.identifiers import is_failure
from shadowloop.rules.comparison.arguments import matches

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


_MAX_NAMES = 6  # of tools, in a description


class CallDigest(NamedTuple):
    """One call, or all the calls of one reply, as hashes.

    `key` stands for the tools and their arguments. `result` is None while it is unknown. `shown`
    is the result as the model saw it, the only form in which a history has an earlier one.
    `is_masked` says that the arguments hold a mask which many values share.
    """

    tools: tuple[str, ...]
    key: int
    result: int | None = None
    kind: ResultKind = "answer"
    shown: int | None = None
    is_masked: bool = False

    def has_moved_on_from(self, earlier: "CallDigest") -> bool:
        is_known = self.result is not None and earlier.result is not None
        is_error = self.kind in ("error", "transient error")
        return is_known and not is_error and earlier.result not in (self.result, self.shown)


class Streak(NamedTuple):
    """How many actions running have equalled the action `length` places before them.

    `unchanged` counts only those since a result last moved on.
    """

    length: int
    equal: int
    unchanged: int


class Excess(NamedTuple):
    rule: str
    detail: str
    only_warns: bool = False

    @property
    def stops(self) -> bool:
        return self.rule == "repeated_call" and not self.only_warns


@record
class Repeats:
    """All that needs remembering of the actions so far, however many there were."""

    recent: tuple[CallDigest, ...] = ()
    """The last few actions, newest first."""
    streaks: tuple[Streak, ...] = ()
    """One for each length of cycle that the newest action continues, the shortest first."""
    in_turn: int = 0
    """The actions since the user last spoke."""
    for_words: int = 0
    """The actions since the user last said something new."""

    def after(self, action: CallDigest | None, limits: Limits) -> "Repeats":
        """Return the state after an action. None is one whose arguments are unknown."""
        if action is None:
            return Repeats()
        streaks = []
        for length, earlier in enumerate(self.recent[: limits.max_cycle_length], start=1):
            if earlier.key == action.key:
                old = next((each for each in self.streaks if each.length == length), None)
                equal, unchanged = (old.equal, old.unchanged) if old else (0, 0)
                has_moved = action.has_moved_on_from(earlier)
                streaks.append(Streak(length, equal + 1, 0 if has_moved else unchanged + 1))
        recent = (action, *self.recent[: limits.max_cycle_length])
        return Repeats(recent, tuple(streaks), self.in_turn + 1, self.for_words + 1)

    def in_new_turn(self, *, has_new_words: bool) -> "Repeats":
        return replace(self, in_turn=0, for_words=0 if has_new_words else self.for_words)

    def excess(
        self, limits: Limits, *, is_retry_by_code: bool = False, is_duplicate: bool = False
    ) -> Excess | None:
        """Describe the shortest cycle that the newest action takes past its limit.

        `is_retry_by_code` says that no model was asked since the action before. `is_duplicate` says
        that the same reply has made this call already, so that no result has come between the two.
        """
        if limits.max_repeats is None:
            return None
        found = None
        for streak in self.streaks:
            if streak.equal >= streak.length:
                excess = self._judge(
                    streak, limits, limits.max_repeats, is_retry_by_code, is_duplicate
                )
                if excess and excess.stops:
                    return excess
                found = found or excess
        return found

    def _judge(
        self,
        streak: Streak,
        limits: Limits,
        max_repeats: int,
        is_retry_by_code: bool,
        is_duplicate: bool,
    ) -> Excess | None:
        length = streak.length
        unchanged = streak.unchanged // length + 1
        polls = min(streak.equal // length + 1, self.in_turn // length)
        cycle = self.recent[:length]
        # The newest action has no result yet, so its last round speaks for it.
        kinds = {action.kind for action in self.recent[1 : length + 1]}
        for_words = min(unchanged, self.for_words // length)
        # A user may ask the same thing again, and a call that works is then the right response.
        has_failed = not kinds <= {"answer", "pending"}
        stalled = for_words if has_failed else min(unchanged, self.in_turn // length)
        budget = _polling_budget(cycle, limits, max_repeats)
        max_polls = limits.max_polls and max(limits.max_polls, max_repeats)

        checks: list[tuple[int, int | None, str]]
        if budget is not None:
            checks = [(max(polls, for_words), budget, "same arguments")]
        elif is_retry_by_code and kinds != {"answer"}:
            checks = [(polls, max_polls, "same arguments")]
        else:
            is_waiting = not kinds.isdisjoint(("pending", "transient error"))
            allowed = most_tries(max_repeats) if is_waiting else max_repeats
            checks = [
                (stalled, allowed, "same arguments"),
                (polls, max_polls, "as a poll"),
                (for_words, max_polls, "same arguments"),
            ]
            if "error" in kinds:
                checks.append((unchanged, most_tries(max_repeats), "and keeps failing"))
        for times, limit, how in checks:
            if limit is not None and times > limit:
                detail = f"{_name(cycle)} came {times} times running, {how} (limit {limit})"
                # A reply may roll five dice, and equal masks may hide different values.
                is_batch = is_duplicate and budget is None and times <= (max_polls or times)
                is_unsure = is_batch or any(action.is_masked for action in cycle)
                return Excess("repeated_call", detail, only_warns=is_unsure)
        if budget is None and unchanged > max(max_repeats, stalled):
            detail = f"{_name(cycle)} came {unchanged} times running, over several turns"
            return Excess("repeated_across_turns", detail)
        return None


def most_tries(max_repeats: int) -> int:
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


def _name(cycle: tuple[CallDigest, ...]) -> str:
    names = [
        action.tools[0] if len(action.tools) == 1 else f"a set of {len(action.tools)} calls"
        for action in reversed(cycle)
    ]
    if len(names) == 1:
        return names[0]
    rest = [f"{len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else []
    return f"the cycle {' > '.join(names[:_MAX_NAMES] + rest)}"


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
        commands = [text for text in _texts(parse_json(arguments), depth=4) if " " in text.strip()]
        hashes = frozenset(map(hash, commands))
        return cls(tool, words_of(arguments), hashes, words_of(" ".join(commands)))

    def resembles(self, other: "FailedCall") -> bool:
        """Return whether two commands share at least half of the shorter one's words."""
        shared = len(self.command_words & other.command_words)
        shorter = min(len(self.command_words), len(other.command_words))
        return 0 < shorter <= 2 * shared


@record
class RepeatedFailures:
    """The last failed call, and how many steps running have had its failure."""

    last: FailedCall
    words: frozenset[int]
    times: int = 1
    variations: int = 0
    """How many of those steps varied the command of the step before."""

    def excess(self, tool: str, arguments: str, limits: Limits) -> Excess | None:
        """Describe why one more such call is too many. A different approach never is.

        Calls that differ in an id or a path are the items of a batch, of which many may fail.
        They have the budget of a poll.
        """
        if limits.max_repeats is None or tool != self.last.tool:
            return None
        is_varied = 2 * self.variations >= self.times
        limit = most_tries(limits.max_repeats) if is_varied else limits.max_polls
        if limit is None or self.times < limit or matches(tool, tuple(limits.polling)):
            return None
        if is_varied and not FailedCall.of(tool, arguments).resembles(self.last):
            return None
        detail = f"{tool} got the same failure {self.times} times running (limit {limit})"
        return Excess("repeated_call", detail)


def after_failure(
    earlier: RepeatedFailures | None, attempt: FailedCall, failure: str
) -> RepeatedFailures:
    """Return the state after a failed call. A failure that only quotes its call is the same one."""
    words = words_of(failure)
    if earlier is None or earlier.last.tool != attempt.tool:
        return RepeatedFailures(attempt, words)
    if not words ^ earlier.words <= attempt.words | earlier.last.words:
        return RepeatedFailures(attempt, words)
    is_varied = attempt.commands != earlier.last.commands and attempt.resembles(earlier.last)
    variations = earlier.variations + is_varied
    return RepeatedFailures(attempt, words, earlier.times + 1, variations)


def _texts(value: object, depth: int) -> list[str]:
    if isinstance(value, str):
        return [value]
    if depth == 0 or not isinstance(value, (dict, list)):
        return []
    inner = value.values() if isinstance(value, dict) else value
    texts = [text for each in inner for text in _texts(each, depth - 1)]
    # A list of strings is how many tools take a command.
    return [" ".join(texts)] if isinstance(value, list) else texts
