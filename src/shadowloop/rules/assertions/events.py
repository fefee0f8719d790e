"""Conversion of prompts, decisions and tool calls into the events that assertions check.

Every prompt repeats the history of the last one, so only its new messages become events.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from shadowloop.records.events import (
    AssistantMessage,
    Event,
    Exchange,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.messages import Message, PromptView, ToolRequest, ToolResult
from shadowloop.records.runs import ToolCall


@dataclass(slots=True)
class _NodeDialogue:
    """The dialogue of one node in one run."""

    exchange: Exchange | None
    replies: list[str] = field(default_factory=list)
    """What the node has said since `exchange`."""
    awaits_results: bool = False


class EventBuilder:
    """Builds the events of one conversation, run by run.

    A `node` is a part of the agent with a prompt of its own, such as a router or a guardrail.
    """

    def __init__(self) -> None:
        self._last_prompts: dict[Hashable, PromptView] = {}
        self._known_texts: set[str] = set()
        self._node_by_user_text: dict[str, Hashable] = {}
        self._user_texts_in_run: set[str] = set()
        self._known_decisions: set[Hashable] = set()
        self._unanswered: list[ToolRequest] = []
        self._dialogues: dict[Hashable, _NodeDialogue] = {}
        self._dialogue_by_step: dict[int, _NodeDialogue] = {}
        self._exchange: Exchange | None = None

    def start_run(self) -> None:
        """Reset the state that belongs to one run."""
        self._dialogues, self._dialogue_by_step, self._user_texts_in_run = {}, {}, set()

    def from_prompt(
        self, step: int, prompt: PromptView, node: Hashable = None, *, is_whole: bool = True
    ) -> Iterator[Event]:
        """Yield an event for each new message of a prompt, and then the `PromptEvent`.

        `is_whole` is False if the provider keeps the rest of the history.
        """
        previous, opens_run = self._last_prompts.get(node), not self._dialogues
        self._last_prompts[node] = prompt
        extends = previous is not None and _extends(previous, prompt)
        added = prompt.history[previous.length if previous and extends else 0 : prompt.length]
        if opens_run and not added:  # The user repeated a message, with no history before it.
            added = prompt.messages[_after_last_reply(prompt.messages) :]
        newest = _after_last_reply(added)

        for message in prompt.system:
            if self._add_if_new(message.text):
                yield InputMessage(step, "system", message.text)
        yield from self._from_history(added[:newest], node, is_new=extends or previous is None)
        for message in added[newest:]:
            # A user may well write "yes" twice, though the history no longer shows the first.
            yield from self._from_input(step, message, node, is_new=extends or opens_run)
        dialogue = self._dialogue_by_step[step] = self._update_dialogue(
            node, prompt, added[newest:]
        )
        self._exchange = dialogue.exchange
        yield PromptEvent(
            step, prompt, None if extends else previous, is_whole, dialogue.exchange, opens_run
        )

    def from_decision(self, step: int, decision: Message) -> Iterator[Event]:
        """Yield the event for the text of a model's decision, if it has any."""
        text, requests = decision.text, decision.requests
        self._known_decisions.add(_decision_key(text, requests))
        if requests:
            self._unanswered = list(requests)
        if dialogue := self._dialogue_by_step.get(step):
            dialogue.replies.append(text)
            dialogue.awaits_results = bool(requests)
        if text:
            yield AssistantMessage(step, text, with_calls=bool(requests))

    def mark_recorded(self, call: ToolCall) -> None:
        """Record that a call was observed, so that a later prompt does not report it again."""
        for request in self._unanswered:
            if request.name == call.tool and call.call_id in (None, request.id):
                self._unanswered.remove(request)
                return

    def from_call(self, call: ToolCall) -> Event:
        """Return the event for a tool call."""
        if call.result:
            self._known_texts.add(call.result)
        return ToolCallEvent(call)

    def _update_dialogue(
        self, node: Hashable, prompt: PromptView, newest: Sequence[Message]
    ) -> _NodeDialogue:
        """Return the node's dialogue, updated with the newest messages of its prompt."""
        dialogue = self._dialogues.get(node)
        if dialogue is None:
            dialogue = _NodeDialogue(_last_exchange(prompt.messages) or self._exchange)
        elif any(message.opens_turn for message in newest):
            # A summary may take the place of all the history, results included.
            is_alone = len(newest) == prompt.length and not any(
                message.results for message in newest
            )
            if not (is_alone and dialogue.awaits_results) and (
                new := _last_exchange(prompt.messages)
            ):
                question = new.question or "\n".join(filter(None, dialogue.replies))
                dialogue = _NodeDialogue(Exchange(question, new.answer))
        self._dialogues[node] = dialogue
        return dialogue

    def _from_history(
        self, messages: Sequence[Message], node: Hashable, *, is_new: bool
    ) -> Iterator[Event]:
        """Yield events for summaries, and for history that was not recorded as it happened."""
        recalled = set()
        requested: list[ToolRequest] = []  # Some APIs give each parallel call its own message.
        for message in messages:
            if message.role != "assistant":
                requested = []
                yield from self._from_input(None, message, node, is_new=is_new)
                continue
            text, requests = message.text, message.requests
            if (key := _decision_key(text, requests)) not in self._known_decisions:
                recalled.add(key)
                if text:
                    yield AssistantMessage(None, text, with_calls=bool(requests))
                requested += requests
                self._unanswered = requested
        self._known_decisions |= recalled

    def _from_input(
        self, step: int | None, message: Message, node: Hashable, *, is_new: bool
    ) -> Iterator[Event]:
        """Yield events for a message from the user, the application or a tool."""
        for result in message.results:
            matching = (pending for pending in self._unanswered if result.id in (None, pending.id))
            if self._unanswered and (request := next(matching, None)):
                self._unanswered.remove(request)
                self._known_texts.add(result.content)
                yield ToolCallEvent(_recalled_call(request, result), is_recalled=True)
            elif self._add_if_new(result.content):
                yield InputMessage(step, "tool", result.content)
        text = message.text
        if not message.opens_turn:
            if self._add_if_new(text):
                yield InputMessage(step, "system", text)
            return
        may_be_known = step is None or text in self._user_texts_in_run
        if may_be_known and self._node_by_user_text.get(text, node) != node:
            return
        if is_new or text not in self._known_texts:
            self._known_texts.add(text)
            self._node_by_user_text[text] = node
            self._user_texts_in_run.add(text)
            yield InputMessage(step, "user", text)

    def _add_if_new(self, text: str) -> bool:
        """Return True the first time that a non-empty text is passed."""
        if not text or text in self._known_texts:
            return False
        self._known_texts.add(text)
        return True


def _extends(previous: PromptView, prompt: PromptView) -> bool:
    """Return whether a prompt begins with all the messages of the previous one."""
    if prompt.length < previous.length:
        return False
    return prompt.history is previous.history or [*prompt.history[: previous.length]] == [
        *previous.messages
    ]


def _after_last_reply(messages: Sequence[Message]) -> int:
    index = len(messages)
    while index and messages[index - 1].role != "assistant":
        index -= 1
    return index


def _last_exchange(messages: Sequence[Message]) -> Exchange | None:
    """Return the user's last message and what the agent said before it.

    Consecutive messages from the user all answer the same question.
    """
    answer = None
    replies: list[str] = []
    for message in reversed(messages):
        if message.role == "assistant":
            if answer is not None and (text := message.text):
                replies.append(text)
        elif message.opens_turn:
            if replies:
                break
            answer = message.text if answer is None else answer
    return None if answer is None else Exchange("\n".join(reversed(replies)), answer)


def _recalled_call(request: ToolRequest, result: ToolResult) -> ToolCall:
    return ToolCall(
        None,
        request.name,
        request.arguments,
        result=result.content,
        failed=result.failed,
        executed=True,
        call_id=request.id,
    )


def _decision_key(text: str, requests: Sequence[ToolRequest]) -> Hashable:
    """Return a key that identifies a decision when it appears in a later prompt.

    Arguments are left out, because frameworks rewrite them in their own way.
    """
    return text.strip(), *[(request.id, request.name) for request in requests]
