"""Prompts and decisions to events. Every prompt repeats the last, so only its news is told."""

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
class _Voice:
    """One node in one run. `said` is what it has said since `exchange`."""

    exchange: Exchange | None
    said: list[str] = field(default_factory=list)
    awaits_results: bool = False


class EventBuilder:
    """One follows one conversation. A `node` is a part of the agent with a prompt of its own."""

    def __init__(self) -> None:
        self._last: dict[Hashable, PromptView] = {}
        self._told: set[str] = set()
        self._first_shown_to: dict[str, Hashable] = {}  # the node, by the user's words
        self._written_in_run: set[str] = set()
        self._decided: set[Hashable] = set()
        self._unanswered: list[ToolRequest] = []
        self._voices: dict[Hashable, _Voice] = {}
        self._asked_at: dict[int, _Voice] = {}
        self._exchange: Exchange | None = None

    def start_run(self) -> None:
        self._voices, self._asked_at, self._written_in_run = {}, {}, set()

    def from_prompt(
        self, step: int, shown: PromptView, node: Hashable = None, *, is_whole: bool = True
    ) -> Iterator[Event]:
        last, opens_run = self._last.get(node), not self._voices
        self._last[node] = shown
        goes_on = last is not None and _goes_on(last, shown)
        news = shown.history[last.length if last and goes_on else 0 : shown.length]
        if opens_run and not news:  # the same words again, with no history before them
            news = shown.messages[_after_last_reply(shown.messages) :]
        newest = _after_last_reply(news)

        for message in shown.system:
            if self._is_untold(message.text):
                yield InputMessage(step, "system", message.text)
        yield from self._earlier(news[:newest], node, is_news=goes_on or last is None)
        for message in news[newest:]:
            # A user may well write "yes" twice, though the history no longer shows the first.
            yield from self._given(step, message, node, is_news=goes_on or opens_run)
        voice = self._asked_at[step] = self._voice(node, shown, news[newest:])
        self._exchange = voice.exchange
        yield PromptEvent(
            step, shown, None if goes_on else last, is_whole, voice.exchange, opens_run
        )

    def from_decision(self, step: int, decision: Message) -> Iterator[Event]:
        text, requests = decision.text, decision.requests
        self._decided.add(_wording(text, requests))
        if requests:
            self._unanswered = list(requests)
        if voice := self._asked_at.get(step):
            voice.said.append(text)
            voice.awaits_results = bool(requests)
        if text:
            yield AssistantMessage(step, text, with_calls=bool(requests))

    def mark_recorded(self, call: ToolCall) -> None:
        """This call is seen as it happens, so a later prompt need not tell of it."""
        for asked in self._unanswered:
            if asked.name == call.tool and call.call_id in (None, asked.id):
                self._unanswered.remove(asked)
                return

    def from_call(self, call: ToolCall) -> Event:
        if call.result:
            self._told.add(call.result)
        return ToolCallEvent(call)

    def _voice(self, node: Hashable, shown: PromptView, newest: Sequence[Message]) -> _Voice:
        voice = self._voices.get(node)
        if voice is None:
            voice = _Voice(_last_exchange(shown.messages) or self._exchange)
        elif any(message.opens_turn for message in newest):
            # A summary may take the place of all the history, results included.
            is_alone = len(newest) == shown.length and not any(each.results for each in newest)
            if not (is_alone and voice.awaits_results) and (new := _last_exchange(shown.messages)):
                asked = new.question or "\n".join(filter(None, voice.said))
                voice = _Voice(Exchange(asked, new.answer))
        self._voices[node] = voice
        return voice

    def _earlier(
        self, messages: Sequence[Message], node: Hashable, *, is_news: bool
    ) -> Iterator[Event]:
        """History that was not recorded as it happened, and summaries."""
        recalled = set()
        requested: list[ToolRequest] = []  # some APIs give each parallel call a message of its own
        for message in messages:
            if message.role != "assistant":
                requested = []
                yield from self._given(None, message, node, is_news=is_news)
                continue
            text, requests = message.text, message.requests
            if (wording := _wording(text, requests)) not in self._decided:
                recalled.add(wording)
                if text:
                    yield AssistantMessage(None, text, with_calls=bool(requests))
                requested += requests
                self._unanswered = requested
        self._decided |= recalled

    def _given(
        self, step: int | None, message: Message, node: Hashable, *, is_news: bool
    ) -> Iterator[Event]:
        for result in message.results:
            asked = (each for each in self._unanswered if result.id in (None, each.id))
            if self._unanswered and (request := next(asked, None)):
                self._unanswered.remove(request)
                self._told.add(result.content)
                yield ToolCallEvent(_answered(request, result), is_recalled=True)
            elif self._is_untold(result.content):
                yield InputMessage(step, "tool", result.content)
        text = message.text
        if not message.opens_turn:
            if self._is_untold(text):
                yield InputMessage(step, "system", text)
            return
        may_be_known = step is None or text in self._written_in_run
        if may_be_known and self._first_shown_to.get(text, node) != node:
            return
        if is_news or text not in self._told:
            self._told.add(text)
            self._first_shown_to[text] = node
            self._written_in_run.add(text)
            yield InputMessage(step, "user", text)

    def _is_untold(self, text: str) -> bool:
        """True once for each text."""
        if not text or text in self._told:
            return False
        self._told.add(text)
        return True


def _goes_on(last: PromptView, shown: PromptView) -> bool:
    if shown.length < last.length:
        return False
    return shown.history is last.history or [*shown.history[: last.length]] == [*last.messages]


def _after_last_reply(messages: Sequence[Message]) -> int:
    place = len(messages)
    while place and messages[place - 1].role != "assistant":
        place -= 1
    return place


def _last_exchange(messages: Sequence[Message]) -> Exchange | None:
    """One message of the user's may follow another, and answers the same question."""
    answer = None
    said: list[str] = []
    for message in reversed(messages):
        if message.role == "assistant":
            if answer is not None and (text := message.text):
                said.append(text)
        elif message.opens_turn:
            if said:
                break
            answer = message.text if answer is None else answer
    return None if answer is None else Exchange("\n".join(reversed(said)), answer)


def _answered(request: ToolRequest, result: ToolResult) -> ToolCall:
    return ToolCall(
        None,
        request.name,
        request.arguments,
        result=result.content,
        failed=result.failed,
        executed=True,
        call_id=request.id,
    )


def _wording(text: str, requests: Sequence[ToolRequest]) -> Hashable:
    """Frameworks write a call's arguments back in their own way, so those are left out."""
    return text.strip(), *[(each.id, each.name) for each in requests]
