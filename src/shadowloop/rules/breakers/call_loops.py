"""Detection of loops in a run's tool calls and their results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shadowloop.formats.values import CUT_MARK
from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, PromptView, ToolResult
from shadowloop.records.privacy import contains_shared_mask
from shadowloop.rules.breakers.repeats import (
    CallDigest,
    FailedCall,
    LimitExceeded,
    RepeatCounter,
    RepeatedFailures,
    ResultKind,
    after_failure,
    result_kind,
)
from shadowloop.rules.comparison.arguments import canonical_arguments

# This bounds the search, so that a history without calls is not read whole at each step.
_MAX_TAIL_MESSAGES = 1_000

_FAILED_KINDS = ("failed work", "error", "transient error")
# Parallel calls take the first of these kinds that any of their results has.
_KIND_PRECEDENCE: tuple[ResultKind, ...] = ("pending", "transient error", "failed work", "answer")
# A result is recognised in a prompt by this many characters at its start.
_RESULT_PREFIX_CHARS = 100
_MAX_RECALLED_CYCLE = 5


@dataclass(slots=True)
class LoopCall:
    """A tool call. Its `result` is filled in when known, and is read only at the next decision."""

    tool: str
    arguments: str | None
    id: str | None = None
    result: str | None = None
    failed: bool = False
    result_in_prompt: str | None = None
    """The result in the form that the model was shown."""

    @property
    def text(self) -> str | None:
        """The tool's own result, or the one that the model saw if that was not recorded whole."""
        is_whole = self.result is not None and CUT_MARK not in self.result
        return self.result if is_whole or self.result_in_prompt is None else self.result_in_prompt


@record
class LoopState:
    """The state after the calls whose results are known. It holds no text except tools' names."""

    calls: RepeatCounter = field(default_factory=RepeatCounter)
    """The repeats, with each call as one action."""
    replies: RepeatCounter = field(default_factory=RepeatCounter)
    """The repeats, with all of a reply's calls as one action, whatever their number and order."""
    failures: RepeatedFailures | None = None
    user_hash: int | None = None
    """A hash of what the user had said when the model last chose a tool."""


class PromptTail(NamedTuple):
    """The messages at the end of a prompt."""

    texts: tuple[str, ...] = ()
    """The user's messages, newest first."""
    has_reply: bool = False
    """Whether the model answered the user in it."""
    follows_calls: bool = False
    """Whether it begins after a message that chose tools."""

    @property
    def user_hash(self) -> int | None:
        """A hash of what the user said, or None if the user said nothing."""
        return hash(self.texts) if self.texts else None


class LoopDetector:
    """Checks each call before it runs, using the results of the calls before it.

    For each decision of the model, call `begin_reply`, then `add` for each call, then `end_reply`.
    """

    def __init__(self, limits: Limits, state: LoopState | None = None) -> None:
        self._limits = limits
        self._state = state or LoopState()
        self._current: list[tuple[LoopCall, CallDigest | None]] = []
        self._current_keys: set[int] = set()
        self._with_current = self._state.calls
        self._has_begun = False

    def state(self) -> LoopState:
        """Return the state, including the results that are known by now."""
        if not self._current:
            return self._state
        state, limits = self._state, self._limits
        actions = [action and _with_result(action, call) for call, action in self._current]
        calls = state.calls
        for action in actions:
            calls = calls.after(action, limits)
        failures = None
        if all(action and action.kind in _FAILED_KINDS for action in actions):
            last = self._current[-1][0]
            attempt = FailedCall.of(last.tool, last.arguments or "")
            failures = after_failure(state.failures, attempt, last.text or "")
        replies = state.replies.after(_as_one_action(actions), limits)
        return LoopState(calls, replies, failures, state.user_hash)

    def add_results(self, results: Iterable[ToolResult]) -> None:
        """Take results from a prompt, for tools that report none themselves."""
        waiting: dict[str | None, list[LoopCall]] = {}
        for call, _ in reversed(self._current):
            waiting.setdefault(call.id, []).append(call)
        for result in results:
            if calls := waiting.get(result.id):
                call = calls.pop()
                call.failed |= result.failed
                call.result_in_prompt = result.content

    def begin_reply(self, prompt: PromptView | None) -> None:
        """Close the last decision, and start a new turn if the user has spoken since."""
        state, is_first = self.state(), not self._has_begun
        if prompt is not None:
            tail = _since_last_calls(prompt)
            user_hash = tail.user_hash or (_last_user_hash(prompt) if is_first else None)
            # A user's message straight after results is the application's reminder, not a turn.
            is_reminder = tail.follows_calls and not tail.has_reply and not is_first
            if user_hash is not None and not is_reminder:
                if tail.follows_calls and len(tail.texts) > 1:
                    state = LoopState(
                        user_hash=user_hash
                    )  # A whole turn has passed without a call.
                elif is_first or tail.has_reply or user_hash != state.user_hash:
                    state = _in_new_turn(state, user_hash)
        self._begin(state)

    def begin_task(self, prompt: PromptView) -> None:
        """Start afresh if the prompt has new words and does not show the last call's result.

        This is for calls that the application makes. An agent that reads its actions from the
        model's text shows each result in a user's message, and a batch job moves to its next item.
        """
        texts = tuple([message.text for message in since_last_reply(prompt) if message.opens_turn])
        if not texts or hash(texts) == self._state.user_hash:
            return
        result = self._current[-1][0].result if self._current else None
        is_shown = result is not None and any(
            result[:_RESULT_PREFIX_CHARS].strip() in text for text in texts
        )
        state = self.state()
        calls = state.calls if is_shown else RepeatCounter()
        self._begin(LoopState(calls, RepeatCounter(), state.failures, hash(texts)))

    def add(self, call: LoopCall, *, is_retry_by_code: bool = False) -> LimitExceeded | None:
        """Add a call to the current decision, and return the limit that it exceeds, if any."""
        action, is_duplicate = None, False
        if call.arguments is not None:
            key = hash((call.tool, canonical_arguments(call.tool, call.arguments)))
            action = CallDigest((call.tool,), key, is_masked=contains_shared_mask(call.arguments))
            is_duplicate = key in self._current_keys
            self._current_keys.add(key)
        self._current.append((call, action))
        self._with_current = self._with_current.after(action, self._limits)
        excess = self._with_current.excess(
            self._limits, is_retry_by_code=is_retry_by_code, is_duplicate=is_duplicate
        )
        failures = self._state.failures
        if failures and not (excess and excess.stops):
            return failures.excess(call.tool, call.arguments or "", self._limits) or excess
        return excess

    def end_reply(self) -> LimitExceeded | None:
        """Check the calls of the current decision as one action."""
        if len(self._current) < 2 and not self._state.replies.streaks:
            return None
        action = _as_one_action([action for _, action in self._current])
        return self._state.replies.after(action, self._limits).excess(self._limits)

    def _begin(self, state: LoopState) -> None:
        self._state, self._with_current, self._current = state, state.calls, []
        self._current_keys, self._has_begun = set(), True


def state_from_history(history: Sequence[Message], limits: Limits) -> LoopState | None:
    """Return the state that a prompt's earlier calls lead to, or None if it shows no call."""
    rounds = max(2 * (limits.max_repeats or 0), 0, *limits.polling.values())
    max_decisions = min(limits.max_cycle_length, _MAX_RECALLED_CYCLE) * rounds
    indexes: list[int] = []
    for index in range(len(history) - 1, -1, -1):
        if len(indexes) >= max_decisions:
            break
        if history[index].role == "assistant" and history[index].requests:
            indexes.append(index)
    if not indexes:
        return None
    loop = LoopDetector(limits)
    for index in range(indexes[-1], len(history)):
        if requests := history[index].requests:
            loop.begin_reply(PromptView((), history, index, None))
            for request in requests:
                loop.add(LoopCall(request.name, request.arguments, request.id))
        elif results := history[index].results:
            loop.add_results(results)
    return loop.state()


def since_last_reply(prompt: PromptView) -> list[Message]:
    """Return the messages that follow the model's last one."""
    start = prompt.length
    while start and prompt.history[start - 1].role != "assistant":
        start -= 1
    return list(prompt.history[start : prompt.length])


def _since_last_calls(prompt: PromptView) -> PromptTail:
    """Return what follows the last message in which the model chose tools.

    Where the history shows no calls, that is what follows the model's last message.
    """
    texts: list[str] = []
    latest: tuple[str, ...] | None = None
    for index in range(prompt.length - 1, max(prompt.length - _MAX_TAIL_MESSAGES, 0) - 1, -1):
        message = prompt.history[index]
        if message.role == "assistant":
            if message.requests:
                return PromptTail(tuple(texts), has_reply=latest is not None, follows_calls=True)
            latest = tuple(texts) if latest is None else latest
        elif message.opens_turn:
            texts.append(message.text)
    return PromptTail(tuple(texts)) if latest is None else PromptTail(latest, has_reply=True)


def _last_user_hash(prompt: PromptView) -> int | None:
    """Return a hash of the user's last message, wherever it is."""
    for index in range(prompt.length - 1, -1, -1):
        if prompt.history[index].opens_turn:
            return PromptTail((prompt.history[index].text,)).user_hash
    return None


def _in_new_turn(state: LoopState, user_hash: int) -> LoopState:
    is_new = user_hash != state.user_hash
    return LoopState(
        state.calls.in_new_turn(is_new_request=is_new),
        state.replies.in_new_turn(is_new_request=is_new),
        None if is_new else state.failures,
        user_hash,
    )


def _with_result(action: CallDigest, call: LoopCall) -> CallDigest:
    if call.text is None and not call.failed:
        return action
    result = call.text or ""
    kind, result_in_prompt = result_kind(result, call.failed), hash(call.result_in_prompt or result)
    return CallDigest(
        action.tools, action.key, hash(result), kind, result_in_prompt, action.is_masked
    )


def _as_one_action(actions: Sequence[CallDigest | None]) -> CallDigest | None:
    """Return parallel calls as one action, or None if the arguments of any are unknown."""
    known = [action for action in actions if action]
    if len(known) < len(actions) or not known:
        return None
    if len(known) == 1:
        return known[0]
    kinds = {action.kind for action in known}
    if "transient error" in kinds and not kinds <= {"error", "transient error"}:
        kinds.add("pending")  # The other calls' results can still show progress.
    tools = tuple([action.tools[0] for action in known])
    key = hash(tuple(sorted(action.key for action in known)))
    is_masked = any(action.is_masked for action in known)
    if all(action.result is None for action in known):
        return CallDigest(tools, key, is_masked=is_masked)
    # An error's wording is left out, so that it does not pass for progress.
    answered = [action for action in known if "error" not in action.kind]
    return CallDigest(
        tools,
        key,
        hash(frozenset((action.key, action.result) for action in answered)),
        next((kind for kind in _KIND_PRECEDENCE if kind in kinds), "error"),
        hash(frozenset((action.key, action.result_in_prompt) for action in answered)),
        is_masked,
    )
