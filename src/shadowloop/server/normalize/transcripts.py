"""Building a run from an imported chat. Every message of the model is a step."""

from collections.abc import Sequence

import orjson

from shadowloop.formats.usage import with_searches
from shadowloop.formats.values import json_text
from shadowloop.records.messages import Message, Prompt
from shadowloop.records.runs import Run, Step, seconds_between
from shadowloop.rules.prices import PriceList
from shadowloop.server.facts.chats import ChatEntry, read_chat
from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.spans import MessageHistory
from shadowloop.server.normalize.steps import ToolCallMatcher


def build_transcript_run(fact: Fact, prices: PriceList, keep_prompts: bool) -> Run:
    """Return the run that a transcript's fact describes."""
    chat, envelope = read_chat(fact), orjson.loads(fact.envelope)
    tools = json_text(chat.tools) if chat.tools else None
    system = (Message("system", chat.system),) if chat.system else ()
    history, matcher = MessageHistory(), ToolCallMatcher()
    steps: list[Step] = []
    asked_ns, gap = None, chat.gap
    for position, entry in enumerate(chat.entries):
        message, gap = entry.message, gap or entry.gap
        if entry.is_step:
            started_ns, ended_ns = _step_times(chat.entries, position)
            context = history.context(system, tools)
            context.prompt_view.has_gap = gap is not None
            usage, model = with_searches(entry.usage, message), entry.model or chat.model
            reported = usage.input_tokens if usage else None
            prompt = None
            if keep_prompts:
                sent = (*system, *history.messages)
                prompt = Prompt(
                    sent, tools, chat.parameters, gap, len(system), chat.api, chat.extras
                )
            step = Step(
                number=len(steps) + 1,
                step_id=str(position),
                turn=context.user_messages,
                model=model,
                started_ns=started_ns,
                duration_s=seconds_between(started_ns, ended_ns),
                model_s=seconds_between(started_ns, entry.time_ns),
                usage=usage,
                context_tokens=context.estimated_tokens if reported is None else reported,
                tokens_estimated=reported is None or bool(entry.is_share),
                offers_tools=context.offers_tools,
                finish_reason=entry.finish_reason,
                cost_usd=prices.cost_usd(usage, model, time_ns=entry.time_ns or fact.received_ns)
                if usage and usage.is_billable
                else None,
                error=entry.error,
                decision=message,
                prompt_view=context.prompt_view,
                prompt=prompt,
            )
            steps.append(step)
        if message.role == "assistant" and entry.origin != "copied":
            asked_ns = entry.time_ns
            for request in message.requests:
                matcher.requested(len(steps) or None, request, entry.origin)
        for result in message.results:
            is_hosted = message.role == "assistant"
            matcher.answered(
                result, None if is_hosted else seconds_between(asked_ns, entry.time_ns)
            )
        history.add(message)

    times = [entry.time_ns for entry in _own_entries(chat.entries) if entry.time_ns is not None]
    source = chat.source or "live"
    return Run(
        run_id=fact.trace_id,
        trace_id=fact.trace_id,
        parent_run_id=envelope.get("parent"),
        root_run_id=envelope.get("parent"),
        called_by_tool=envelope.get("parent") is not None,
        conversation_id=chat.conversation,
        agent=envelope["agent"],
        version=chat.version or ("human" if source == "human" else None),
        received_ns=fact.received_ns + fact.time_ns,  # a nanosecond a line keeps the file's order
        source=source,
        mode="run" if source == "shadow" else None,
        case=chat.case,
        trial=chat.trial,
        started_ns=min(times, default=None),
        ended_ns=max(times) if len(times) > 1 else None,
        success=chat.success,
        labels={name: value for name, value in (chat.labels or {}).items() if value},
        steps=tuple(steps),
        calls=matcher.calls(),
    )


def _own_entries(entries: Sequence[ChatEntry]) -> Sequence[ChatEntry]:
    """Return the entries without the history that a resumed session begins with."""
    first = next((index for index, entry in enumerate(entries) if entry.is_step), 0)
    is_resumed = any(entry.origin == "copied" for entry in entries[:first])
    return entries[first - 1 :] if is_resumed else entries


def _step_times(entries: Sequence[ChatEntry], position: int) -> tuple[int | None, int | None]:
    """Return the start and the end of the step whose message is at `position`.

    A timestamp says when a message was complete, so a step begins with the one before it.
    """
    last = position
    while last + 1 < len(entries) and entries[last + 1].message.role == "tool":
        last += 1
    started_ns = entries[position - 1].time_ns if position else None
    return started_ns, entries[last].time_ns or entries[position].time_ns
