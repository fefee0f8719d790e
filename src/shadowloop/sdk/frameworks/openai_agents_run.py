"""One call of the Agents SDK's runner, from its first agent through every handoff."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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

from shadowloop.records.formats.values import fields
from shadowloop.sdk.activity import Paused
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.frameworks.attachment import Attachment, Options
from shadowloop.sdk.frameworks.openai_agents_turns import Turns, newest_call_id
from shadowloop.sdk.frameworks.relay import AttachedRun, Outcome, Relay

MARK = "_shadowloop_attachment"  # the attribute that holds an agent's attachment


class AgentAttachment(Attachment):
    def __init__(self, options: Options, own_name: str, *, inherited: bool = False) -> None:
        super().__init__(options, own_name)
        self.inherited = inherited

    def for_inner_agent(self, name: str) -> "AgentAttachment":
        """An agent used as a tool or a guardrail can run away too, so it has the breaker."""
        return AgentAttachment(replace(self._options, name=name), name, inherited=True)


_turns = Turns[AgentAttachment]()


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
