"""Notice one call, or a cycle of calls, that keeps coming and gets nowhere."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from shadowloop.records.frozen import record
from shadowloop.records.limits import Limits
from shadowloop.rules.call_results import ResultKind

_MOST_NAMES = 6  # of tools, in a description


class Action(NamedTuple):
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

    def has_moved_on_from(self, earlier: "Action") -> bool:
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

    recent: tuple[Action, ...] = ()
    """The last few actions, newest first."""
    streaks: tuple[Streak, ...] = ()
    """One for each length of cycle that the newest action continues, the shortest first."""
    in_turn: int = 0
    """The actions since the user last spoke."""
    for_words: int = 0
    """The actions since the user last said something new."""

    def after(self, action: Action | None, limits: Limits) -> "Repeats":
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


def _polling_budget(cycle: tuple[Action, ...], limits: Limits, max_repeats: int) -> int | None:
    """Return the largest limit among the tools of a cycle, if `polling` names any of them."""
    if not limits.polling:
        return None
    budgets = [
        next((budget for glob, budget in limits.polling.items() if fnmatchcase(tool, glob)), None)
        for action in cycle
        for tool in action.tools
    ]
    return max(budget or max_repeats for budget in budgets) if any(budgets) else None


def _name(cycle: tuple[Action, ...]) -> str:
    names = [
        action.tools[0] if len(action.tools) == 1 else f"a set of {len(action.tools)} calls"
        for action in reversed(cycle)
    ]
    if len(names) == 1:
        return names[0]
    rest = [f"{len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
    return f"the cycle {' > '.join(names[:_MOST_NAMES] + rest)}"
