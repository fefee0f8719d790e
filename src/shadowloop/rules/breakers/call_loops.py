"""Detection of loops in a run's tool calls and their results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, PromptView, ToolResult
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.rules.breakers.repeats import (
    CallDigest,
    Excess,
    FailedCall,
    RepeatedFailures,
    Repeats,
    ResultKind,
    after_failure,
    result_kind,
)
from shadowloop.rules.comparison.arguments import canonical_arguments

_FURTHEST_BACK = 1_000  # messages, so that a history without calls is not read whole at each step


class PromptTail(NamedTuple):
    """The end of a prompt."""

    texts: tuple[str, ...] = ()
    """The user's messages, newest first."""
    has_reply: bool = False
    """Whether the model answered the user in it."""
    follows_calls: bool = False
    """Whether it begins after a message that chose tools."""

    @property
    def words(self) -> int | None:
        """A hash of what the user said, or None if the user said nothing."""
        return hash(self.texts) if self.texts else None


def since_last_calls(shown: PromptView) -> PromptTail:
    """Return what follows the last message in which the model chose tools.

    Where the history shows no calls, that is what follows the model's last message.
    """
    texts: list[str] = []
    latest: tuple[str, ...] | None = None
    for place in range(shown.length - 1, max(shown.length - _FURTHEST_BACK, 0) - 1, -1):
        message = shown.history[place]
        if message.role == "assistant":
            if message.requests:
                return PromptTail(tuple(texts), has_reply=latest is not None, follows_calls=True)
            latest = tuple(texts) if latest is None else latest
        elif message.opens_turn:
            texts.append(message.text)
    return PromptTail(tuple(texts)) if latest is None else PromptTail(latest, has_reply=True)


def since_last_reply(shown: PromptView) -> list[Message]:
    """Return the messages that follow the model's last one."""
    start = shown.length
    while start and shown.history[start - 1].role != "assistant":
        start -= 1
    return list(shown.history[start : shown.length])


def latest_words(shown: PromptView) -> int | None:
    """Return a hash of the user's last message, wherever it is."""
    for place in range(shown.length - 1, -1, -1):
        if shown.history[place].opens_turn:
            return PromptTail((shown.history[place].text,)).words
    return None


_FAILED = ("failed work", "error", "transient error")
# Of parallel calls, the first of these kinds that any has stands for them all.
_KINDS_BY_PATIENCE: tuple[ResultKind, ...] = ("pending", "transient error", "failed work", "answer")
_QUOTED = 100  # characters of a result by which it is recognised in a prompt
_LONGEST_RECALLED_CYCLE = 5


@dataclass(slots=True)
class LoopCall:
    """A tool call. Its `result` is filled in when known, and is read only at the next decision."""

    tool: str
    arguments: str | None
    id: str | None = None
    result: str | None = None
    failed: bool = False
    shown: str | None = None
    """The result in the form that the model was shown."""

    @property
    def text(self) -> str | None:
        """The tool's own result, unless that could not be recorded whole, as an object's."""
        is_whole = self.result is not None and "[cut: " not in self.result
        return self.result if is_whole or self.shown is None else self.shown


@record
class LoopState:
    """What is remembered of the calls whose results are in. It holds no text but tools' names."""

    calls: Repeats = field(default_factory=Repeats)
    replies: Repeats = field(default_factory=Repeats)
    """The same with a reply's calls as one action, whatever their number and order."""
    failures: RepeatedFailures | None = None
    words: int | None = None
    """A hash of what the user had said when the model last chose a tool."""


class CallLoop:
    """Judges each call before it runs, by the results of the calls before it."""

    def __init__(self, limits: Limits, state: LoopState | None = None) -> None:
        self._limits = limits
        self._state = state or LoopState()
        self._open: list[tuple[LoopCall, CallDigest | None]] = []
        self._open_keys: set[int] = set()
        self._with_open = self._state.calls
        self._has_begun = False

    def state(self) -> LoopState:
        """Return the state with the results that are known by now."""
        if not self._open:
            return self._state
        state, limits = self._state, self._limits
        actions = [action and _with_result(action, call) for call, action in self._open]
        calls = state.calls
        for action in actions:
            calls = calls.after(action, limits)
        failures = None
        if all(action and action.kind in _FAILED for action in actions):
            last = self._open[-1][0]
            attempt = FailedCall.of(last.tool, last.arguments or "")
            failures = after_failure(state.failures, attempt, last.text or "")
        replies = state.replies.after(_together(actions), limits)
        return LoopState(calls, replies, failures, state.words)

    def shown(self, results: Iterable[ToolResult]) -> None:
        """Take results from a prompt, for tools that report none themselves."""
        waiting: dict[str | None, list[LoopCall]] = {}
        for call, _ in reversed(self._open):
            waiting.setdefault(call.id, []).append(call)
        for result in results:
            if calls := waiting.get(result.id):
                call = calls.pop()
                call.failed |= result.failed
                call.shown = result.content

    def begin_reply(self, shown: PromptView | None) -> None:
        """Close the last decision, and note what the user said before the next one."""
        state, is_first = self.state(), not self._has_begun
        if shown is not None:
            tail = since_last_calls(shown)
            words = tail.words or (latest_words(shown) if is_first else None)
            # A user's message straight after results is the application's reminder, not a turn.
            is_reminder = tail.follows_calls and not tail.has_reply and not is_first
            if words is not None and not is_reminder:
                if tail.follows_calls and len(tail.texts) > 1:
                    state = LoopState(words=words)  # a whole turn has passed without a call
                elif is_first or tail.has_reply or words != state.words:
                    state = _in_new_turn(state, words)
        self._begin(state)

    def begin_task(self, shown: PromptView) -> None:
        """Start afresh if the prompt has new words and does not show the last call's result.

        This is for calls that the application makes. An agent that reads its actions from the
        model's text shows each result in a user's message, and a batch job moves to its next item.
        """
        texts = tuple([each.text for each in since_last_reply(shown) if each.opens_turn])
        if not texts or hash(texts) == self._state.words:
            return
        result = self._open[-1][0].result if self._open else None
        is_shown = result is not None and any(result[:_QUOTED].strip() in text for text in texts)
        state = self.state()
        calls = state.calls if is_shown else Repeats()
        self._begin(LoopState(calls, Repeats(), state.failures, hash(texts)))

    def add(self, call: LoopCall, *, is_retry_by_code: bool = False) -> Excess | None:
        """Add a call to the open decision, and describe the limit that it passes, if any."""
        action, is_duplicate = None, False
        if call.arguments is not None:
            key = hash((call.tool, canonical_arguments(call.tool, call.arguments)))
            action = CallDigest((call.tool,), key, is_masked=holds_shared_mask(call.arguments))
            is_duplicate = key in self._open_keys
            self._open_keys.add(key)
        self._open.append((call, action))
        self._with_open = self._with_open.after(action, self._limits)
        excess = self._with_open.excess(
            self._limits, is_retry_by_code=is_retry_by_code, is_duplicate=is_duplicate
        )
        failures = self._state.failures
        if failures and not (excess and excess.stops):
            return failures.excess(call.tool, call.arguments or "", self._limits) or excess
        return excess

    def end_reply(self) -> Excess | None:
        """Judge the calls of the open decision as one action."""
        if len(self._open) < 2 and not self._state.replies.streaks:
            return None
        together = _together([action for _, action in self._open])
        return self._state.replies.after(together, self._limits).excess(self._limits)

    def _begin(self, state: LoopState) -> None:
        self._state, self._with_open, self._open = state, state.calls, []
        self._open_keys, self._has_begun = set(), True


def state_from_history(history: Sequence[Message], limits: Limits) -> LoopState | None:
    """Return the state that a prompt's earlier calls lead to, or None if it shows no call."""
    rounds = max(2 * (limits.max_repeats or 0), 0, *limits.polling.values())
    wanted = min(limits.max_cycle_length, _LONGEST_RECALLED_CYCLE) * rounds
    places: list[int] = []
    for place in range(len(history) - 1, -1, -1):
        if len(places) >= wanted:
            break
        if history[place].role == "assistant" and history[place].requests:
            places.append(place)
    if not places:
        return None
    loop = CallLoop(limits)
    for place in range(places[-1], len(history)):
        if requests := history[place].requests:
            loop.begin_reply(PromptView((), history, place, None))
            for request in requests:
                loop.add(LoopCall(request.name, request.arguments, request.id))
        elif results := history[place].results:
            loop.shown(results)
    return loop.state()


def _in_new_turn(state: LoopState, words: int) -> LoopState:
    is_new = words != state.words
    return LoopState(
        state.calls.in_new_turn(has_new_words=is_new),
        state.replies.in_new_turn(has_new_words=is_new),
        None if is_new else state.failures,
        words,
    )


def _with_result(action: CallDigest, call: LoopCall) -> CallDigest:
    if call.text is None and not call.failed:
        return action
    result = call.text or ""
    kind, shown = result_kind(result, call.failed), hash(call.shown or result)
    return CallDigest(action.tools, action.key, hash(result), kind, shown, action.is_masked)


def _together(actions: Sequence[CallDigest | None]) -> CallDigest | None:
    known = [action for action in actions if action]
    if len(known) < len(actions) or not known:
        return None
    if len(known) == 1:
        return known[0]
    kinds = {action.kind for action in known}
    if "transient error" in kinds and not kinds <= {"error", "transient error"}:
        kinds.add("pending")  # the other calls' results can still move on
    tools = tuple([action.tools[0] for action in known])
    key = hash(tuple(sorted(action.key for action in known)))
    is_masked = any(action.is_masked for action in known)
    if all(action.result is None for action in known):
        return CallDigest(tools, key, is_masked=is_masked)
    # An error's wording is left out, so that it does not pass for a result that has moved on.
    answered = [action for action in known if "error" not in action.kind]
    return CallDigest(
        tools,
        key,
        hash(frozenset((action.key, action.result) for action in answered)),
        next((kind for kind in _KINDS_BY_PATIENCE if kind in kinds), "error"),
        hash(frozenset((action.key, action.shown) for action in answered)),
        is_masked,
    )
