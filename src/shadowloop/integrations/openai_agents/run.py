"""One call of the Agents SDK's runner, through every handoff, and its place in a chat."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from agents import (
    Agent,
    MaxTurnsExceeded,
    MessageOutputItem,
    RunContextWrapper,
    RunResult,
    get_current_trace,
)
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from shadowloop.formats.values import fields
from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import AttachedRun, Attachment, CallOutcome, FrameworkCall
from shadowloop.sdk.breaker import MAX_CONVERSATIONS, BreakerTripped
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tracing.spans import Paused

T = TypeVar("T")

ATTACHMENT_ATTRIBUTE = "_shadowloop_attachment"
"""The attribute of an agent that holds its attachment."""

_MAX_LINKS = 3 * MAX_CONVERSATIONS
"""Each turn has up to three links: the ids of its conversation, a response and a tool call."""


class AgentAttachment(Attachment):
    """An attachment that passes on to inner agents. Theirs are `inherited`."""

    def __init__(
        self, options: AttachOptions, default_name: str, *, inherited: bool = False
    ) -> None:
        super().__init__(options, default_name)
        self.inherited = inherited

    def for_inner_agent(self, name: str) -> "AgentAttachment":
        """Return the attachment for an agent used as a tool or guardrail, which can loop too."""
        return AgentAttachment(replace(self._options, name=name), name, inherited=True)


class ChatTurns(Generic[T]):
    """Recognises the next turn of a chat, which starts with the agent that was last handed to.

    That agent is the user's own object and may serve other chats unattached, so it is not marked. A
    turn is recognised by its agent's name and by its links, which are the ids that it shares with
    the turn before. A link that is not a string is ignored.
    """

    def __init__(self) -> None:
        # The lock is reentrant because the garbage collector may end a run while it is held.
        self._lock = threading.RLock()
        self._expected: dict[tuple[str, str], T] = {}  # The oldest comes first.

    def expect(self, agent: str, links: Iterable[object], value: T) -> None:
        with self._lock:
            for key in _keys(agent, links):
                self._expected.pop(key, None)
                self._expected[key] = value
            while len(self._expected) > _MAX_LINKS:
                del self._expected[next(iter(self._expected))]

    def find(self, agent: str, links: Iterable[object]) -> T | None:
        return next(filter(None, map(self._expected.get, _keys(agent, links))), None)


_turns = ChatTurns[AgentAttachment]()


def newest_call_id(history: object) -> object:
    """Return the id of the last tool call or handoff in a run's input, which may be plain text."""
    newest_first = reversed(history) if isinstance(history, list) else ()
    return next(filter(None, (fields(item).get("call_id") for item in newest_first)), None)


def _keys(agent: str, links: Iterable[object]) -> list[tuple[str, str]]:
    return [(agent, link) for link in links if isinstance(link, str)]


def continued_attachment(call: Mapping[str, Any]) -> AgentAttachment | None:
    """Return the attachment of the previous turn, if this call continues an attached chat."""
    history = call.get("input") or call.get("starting_input")
    links = (_conversation(call), call.get("previous_response_id"), newest_call_id(history))
    return _turns.find(call["starting_agent"].name, links)


class RunnerCall(AttachedRun):
    """One call of the runner. `call` holds its arguments by name.

    Only a streamed run has a `streamed_result` among them.
    """

    attachment: AgentAttachment

    def __init__(
        self, attachment: AgentAttachment, call: Mapping[str, Any], in_tool: FrameworkCall | None
    ) -> None:
        super().__init__(attachment, _conversation(call))
        self.speaker: str | None = None
        # The key is the id of the model that the proxy records.
        self.model_proxies: dict[int, Any] = {}
        self._call = call
        self._in_tool = in_tool
        self._streamed = call.get("streamed_result")

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.ended and not self.attachment.inherited and (self._streamed or result):
            self._expect_next_turn(self._streamed or result)
        super().end(result, error)

    @never_raises
    def _expect_next_turn(self, result: Any) -> None:
        agent = result.last_agent
        if agent is self._call["starting_agent"] and hasattr(agent, ATTACHMENT_ATTRIBUTE):
            return
        call_id = newest_call_id(result.to_input_list())
        links = (_conversation(self._call), result.last_response_id, call_id)
        _turns.expect(agent.name, links, self.attachment)

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        if error is None and self._streamed:
            error = _deferred_error(self._streamed)
        if error is None and (self._streamed or result).interruptions:
            error = Paused()
            # The enclosing tool returns at once, and is called again after the approval.
            if self._in_tool:
                self._in_tool.pending_error = error
        return result, error

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        # The fallback was written for the outer agent's caller.
        if self.attachment.inherited:
            raise trip.copy()
        agent, is_result = self._call["starting_agent"], isinstance(fallback, RunResult)
        messages = [_message(agent, fallback)] if isinstance(fallback, str) else []
        if self._streamed:
            self._streamed.final_output = fallback.final_output if is_result else fallback
            self._streamed.new_items = [*self._streamed.new_items, *messages]
            return None
        if is_result:
            return fallback
        run_input, context = self._call["input"], self._call.get("context")
        is_wrapped = isinstance(context, RunContextWrapper)
        return RunResult(
            # The input of a resumed run is its state.
            input=getattr(run_input, "_original_input", run_input),
            new_items=[*messages],
            raw_responses=[],
            final_output=fallback,
            input_guardrail_results=[],
            output_guardrail_results=[],
            tool_input_guardrail_results=[],
            tool_output_guardrail_results=[],
            context_wrapper=self._call["context"] if is_wrapped else RunContextWrapper(context),
            _last_agent=agent,
        )


def _deferred_error(streamed: Any) -> BaseException | None:
    """Return the error at which the streamed loop only stops, and which `stream_events` raises."""
    limit = streamed.max_turns
    if limit is not None and streamed.current_turn > limit and streamed.final_output is None:
        return MaxTurnsExceeded(f"Max turns ({limit}) exceeded")
    stored: BaseException | None = streamed._stored_exception
    return stored


def _message(agent: Agent[Any], text: str) -> MessageOutputItem:
    content = ResponseOutputText(type="output_text", text=text, annotations=[])
    message = ResponseOutputMessage(
        id=FAKE_RESPONSES_ID,
        type="message",
        role="assistant",
        status="completed",
        content=[content],
    )
    return MessageOutputItem(agent, message)


@never_raises
def _conversation(call: Mapping[str, Any]) -> object:
    resumed = fields(call.get("input") or call.get("run_state"))
    return (
        getattr(call.get("session"), "session_id", None)
        or call.get("conversation_id")
        or resumed.get("_conversation_id")
        or fields(call.get("run_config")).get("group_id")
        or getattr(get_current_trace(), "group_id", None)
        or fields(resumed.get("_trace_state")).get("group_id")
    )
