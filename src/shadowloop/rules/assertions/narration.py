"""Prompts and decisions to events. Every prompt repeats the last, so only its news is told."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from shadowloop.records.dialogue import Called, Event, Prompted, Said, Told
from shadowloop.records.messages import Message, Shown
from shadowloop.records.runs import ToolCall


class Narrator:
    """One follows one conversation. A `node` is a part of the agent with a prompt of its own."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Shown] = {}
        self._told: set[str] = set()
        self._decided: set[Hashable] = set()
        self._unanswered: list[ToolCall] = []
        self._is_new_run = True

    def run_begins(self) -> None:
        self._is_new_run = True

    def prompted(
        self, step: int, shown: Shown, node: Hashable = None, *, is_whole: bool = True
    ) -> Iterator[Event]:
        last = self._last.get(node)
        self._last[node] = shown
        goes_on = last is not None and _goes_on(last, shown)
        news = shown.history[last.length if last and goes_on else 0 : shown.length]
        if self._is_new_run and not news:  # the same words again, with no history before them
            news = shown.messages[_after_last_reply(shown.messages) :]
        newest = _after_last_reply(news)

        for message in shown.system:
            yield from self._unless_told(step, "system", message.text)
        yield from self._earlier(news[:newest], is_news=goes_on or last is None)
        for message in news[newest:]:
            # A user may well write "yes" twice, though the history no longer shows the first.
            yield from self._given(step, message, is_news=goes_on or self._is_new_run)
        self._is_new_run = False
        yield Prompted(step, shown, None if goes_on else last, is_whole)

    def decided(self, step: int, decision: Message) -> Iterator[Event]:
        self._decided.add(_wording(decision))
        self._unanswered = []
        if text := decision.text:
            yield Said(step, text, with_calls=bool(decision.requests))

    def called(self, call: ToolCall) -> Event:
        if call.result:
            self._told.add(call.result)
        return Called(call)

    def _earlier(self, messages: Sequence[Message], *, is_news: bool) -> Iterator[Event]:
        """History that was not recorded as it happened, and summaries."""
        recalled = set()
        for message in messages:
            if message.role != "assistant":
                yield from self._given(None, message, is_news=is_news)
            elif (wording := _wording(message)) not in self._decided:
                recalled.add(wording)
                if message.text:
                    yield Said(None, message.text, with_calls=bool(message.requests))
                self._unanswered = [
                    ToolCall(None, each.name, each.arguments, call_id=each.id)
                    for each in message.requests
                ]
        self._decided |= recalled

    def _given(self, step: int | None, message: Message, *, is_news: bool) -> Iterator[Event]:
        for result in message.results:
            asked = (call for call in self._unanswered if result.id in (None, call.call_id))
            if call := next(asked, None):
                self._unanswered.remove(call)
                self._told.add(result.content)
                answered = replace(call, result=result.content, failed=result.failed, executed=True)
                yield Called(answered, is_recalled=True)
            else:
                yield from self._unless_told(step, "tool", result.content)
        if message.opens_turn:
            if is_news or message.text not in self._told:
                self._told.add(message.text)
                yield Told(step, "user", message.text)
        else:
            yield from self._unless_told(step, "system", message.text)

    def _unless_told(
        self, step: int | None, by: Literal["system", "tool"], text: str
    ) -> Iterator[Event]:
        if text and text not in self._told:
            self._told.add(text)
            yield Told(step, by, text)


def _goes_on(last: Shown, shown: Shown) -> bool:
    if shown.length < last.length:
        return False
    return shown.history is last.history or [*shown.history[: last.length]] == [*last.messages]


def _after_last_reply(messages: Sequence[Message]) -> int:
    place = len(messages)
    while place and messages[place - 1].role != "assistant":
        place -= 1
    return place


def _wording(decision: Message) -> Hashable:
    """Frameworks write a call's arguments back in their own way, so those are left out."""
    return decision.text.strip(), *((each.id, each.name) for each in decision.requests)
