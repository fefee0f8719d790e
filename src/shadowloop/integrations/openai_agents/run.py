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
from shadowloop.integrations.attachment import AttachedRun, Attachment, Outcome, Relay
from shadowloop.sdk.breaker import MAX_CONVERSATIONS, BreakerTripped
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tracing.spans import Paused

# Know the next turn of a chat, which starts with whichever agent the last turn was handed to.
#
# That agent is the user's own object, and may serve other chats unattached, so it is not marked.
# A turn is known by its agent's name and by its links: the ids that it shares with the turn before.


T = TypeVar("T")

_MAX_LINKS = 3 * MAX_CONVERSATIONS  # a conversation's id, a response's and a tool call's


class ChatTurns(Generic[T]):
    """A link that is not a string is ignored."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may end a run while it is held
        self._expected: dict[tuple[str, str], T] = {}  # the oldest first

    def expect(self, agent: str, links: Iterable[object], value: T) -> None:
        with self._lock:
            for key in _keys(agent, links):
                self._expected.pop(key, None)
                self._expected[key] = value
            while len(self._expected) > _MAX_LINKS:
                del self._expected[next(iter(self._expected))]

    def find(self, agent: str, links: Iterable[object]) -> T | None:
        return next(filter(None, map(self._expected.get, _keys(agent, links))), None)


def newest_call_id(history: object) -> object:
    """Of the last tool call or handoff in a run's input, which may also be only text."""
    newest_first = reversed(history) if isinstance(history, list) else ()
    return next(filter(None, (fields(item).get("call_id") for item in newest_first)), None)


def _keys(agent: str, links: Iterable[object]) -> list[tuple[str, str]]:
    return [(agent, link) for link in links if isinstance(link, str)]


MARK = "_shadowloop_attachment"  # the attribute that holds an agent's attachment


class AgentAttachment(Attachment):
    def __init__(self, options: AttachOptions, own_name: str, *, inherited: bool = False) -> None:
        super().__init__(options, own_name)
        self.inherited = inherited

    def for_inner_agent(self, name: str) -> "AgentAttachment":
        """An agent used as a tool or a guardrail can run away too, so it has the breaker."""
        return AgentAttachment(replace(self._options, name=name), name, inherited=True)


_turns = ChatTurns[AgentAttachment]()


def continued_attachment(call: Mapping[str, Any]) -> AgentAttachment | None:
    """That of the run which ended with this call's agent, if this call goes on with its chat."""
    history = call.get("input") or call.get("starting_input")
    links = (_conversation(call), call.get("previous_response_id"), newest_call_id(history))
    return _turns.find(call["starting_agent"].name, links)


class RunnerCall(AttachedRun):
    """`call` has the runner's arguments by name. Only a streamed run has a `streamed_result`."""

    attachment: AgentAttachment

    def __init__(
        self, attachment: AgentAttachment, call: Mapping[str, Any], in_tool: Relay | None
    ) -> None:
        super().__init__(attachment, _conversation(call))
        self.speaker: str | None = None
        self.stand_ins: dict[int, Any] = {}  # by the id of the model that each records
        self._call = call
        self._in_tool = in_tool
        self._streamed = call.get("streamed_result")

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.ended and not self.attachment.inherited and (self._streamed or result):
            self._expect_next_turn(self._streamed or result)
        super().end(result, error)

    @guarded
    def _expect_next_turn(self, result: Any) -> None:
        agent = result.last_agent
        if agent is self._call["starting_agent"] and hasattr(agent, MARK):
            return
        call_id = newest_call_id(result.to_input_list())
        links = (_conversation(self._call), result.last_response_id, call_id)
        _turns.expect(agent.name, links, self.attachment)

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        if error is None and self._streamed:
            error = _left_to_the_reader(self._streamed)
        if error is None and (self._streamed or result).interruptions:
            error = Paused()
            if self._in_tool:  # which returns at once, and is called again after the approval
                self._in_tool.noted = error
        return result, error

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        if self.attachment.inherited:  # the fallback was written for the outer agent's caller
            raise trip.again()
        agent, is_result = self._call["starting_agent"], isinstance(fallback, RunResult)
        said = [_message(agent, fallback)] if isinstance(fallback, str) else []
        if self._streamed:
            self._streamed.final_output = fallback.final_output if is_result else fallback
            self._streamed.new_items = [*self._streamed.new_items, *said]
            return None
        if is_result:
            return fallback
        question, context = self._call["input"], self._call.get("context")
        is_wrapped = isinstance(context, RunContextWrapper)
        return RunResult(
            input=getattr(question, "_original_input", question),  # a resumed run's is its state
            new_items=[*said],
            raw_responses=[],
            final_output=fallback,
            input_guardrail_results=[],
            output_guardrail_results=[],
            tool_input_guardrail_results=[],
            tool_output_guardrail_results=[],
            context_wrapper=self._call["context"] if is_wrapped else RunContextWrapper(context),
            _last_agent=agent,
        )


def _left_to_the_reader(streamed: Any) -> BaseException | None:
    """For these the streamed loop only stops, and `stream_events` raises."""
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


@guarded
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
