"""Building a run from an imported transcript. Every assistant message is a step."""

from collections.abc import Sequence

import orjson

from shadowloop.formats import chat
from shadowloop.formats.usage import parse_usage, with_searches
from shadowloop.formats.values import json_text
from shadowloop.records.messages import Prompt
from shadowloop.records.runs import Run, Step, seconds_between
from shadowloop.rules.prices import PriceList
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.transcripts import Transcript, TranscriptMessage
from shadowloop.server.normalize.spans import MessageHistory
from shadowloop.server.normalize.steps import ToolCallMatcher


def build_transcript_run(fact: Fact, prices: PriceList, keep_prompts: bool) -> Run:
    """Return the run that a transcript's fact describes."""
    transcript = Transcript.model_validate(orjson.loads(fact.body))
    tools = json_text(chat.parse_tools(transcript.tools)) if transcript.tools else None
    history, matcher = MessageHistory(), ToolCallMatcher()
    steps: list[Step] = []
    asked_ns = None
    for position, entry in enumerate(transcript.messages):
        message = chat.parse_message(entry)
        for result in message.results:
            matcher.answered(result, seconds_between(asked_ns, entry.time_ns))
        if message.role == "assistant":
            asked_ns = entry.time_ns
            started_ns, ended_ns = _step_times(transcript.messages, position)
            context = history.context((), tools)
            usage = with_searches(parse_usage(entry.usage), message)
            reported = usage.input_tokens if usage else None
            step = Step(
                number=len(steps) + 1,
                step_id=str(position),
                turn=context.user_messages,
                model=transcript.model,
                started_ns=started_ns,
                duration_s=seconds_between(started_ns, ended_ns),
                model_s=seconds_between(started_ns, asked_ns),
                usage=usage,
                context_tokens=context.estimated_tokens if reported is None else reported,
                tokens_estimated=reported is None,
                offers_tools=context.offers_tools,
                finish_reason=entry.finish_reason,
                cost_usd=prices.cost_usd(
                    usage, transcript.model, time_ns=asked_ns or fact.received_ns
                )
                if usage and usage.is_billable
                else None,
                decision=message,
                prompt_view=context.prompt_view,
                prompt=Prompt(tuple(history.messages), tools) if keep_prompts else None,
            )
            steps.append(step)
            for request in message.requests:
                matcher.requested(step.number, request)
        history.add(message)

    times = [entry.time_ns for entry in transcript.messages if entry.time_ns is not None]
    source = transcript.source or "live"
    return Run(
        run_id=fact.trace_id,
        trace_id=fact.trace_id,
        agent=orjson.loads(fact.envelope)["agent"],
        version=transcript.version or ("human" if source == "human" else None),
        received_ns=fact.received_ns + fact.time_ns,  # a nanosecond a line keeps the file's order
        source=source,
        mode="run" if source == "shadow" else None,
        case=transcript.case,
        trial=transcript.trial,
        started_ns=min(times, default=None),
        ended_ns=max(times) if len(times) > 1 else None,
        success=transcript.success,
        labels={name: value for name, value in (transcript.labels or {}).items() if value},
        steps=tuple(steps),
        calls=matcher.calls(),
    )


def _step_times(
    entries: Sequence[TranscriptMessage], position: int
) -> tuple[int | None, int | None]:
    """Return the start and the end of the step whose message is at `position`.

    A timestamp says when a message was complete, so a step begins with the one before it.
    """
    last = position
    while last + 1 < len(entries) and entries[last + 1].role in ("tool", "function"):
        last += 1
    started_ns = entries[position - 1].time_ns if position else None
    return started_ns, entries[last].time_ns or entries[position].time_ns
