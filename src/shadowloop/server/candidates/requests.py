"""Turning a recorded step into the question that a candidate is asked.

`load_whole_runs` reads the steps with their prompts, and `build_question` checks one of them.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.cache_points import MARKS
from shadowloop.formats.values import parse_json
from shadowloop.records.attributes import UNDEFINED_TOOL
from shadowloop.records.messages import Message, Opaque, Prompt
from shadowloop.records.runs import Run, Step
from shadowloop.server.analytics.queries import rows, with_tables
from shadowloop.server.candidates.prompt_edits import TextNotFound, edit_prompt
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.config.candidates import AS_RECORDED, Candidate
from shadowloop.server.facts.outcomes import NO_PROMPT, NO_REPLY
from shadowloop.server.normalize.live_runs import accounts_for_its_tokens
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse

KEPT_ELSEWHERE = "the provider keeps the history, and its start is not in the store"


@dataclass(frozen=True, slots=True)
class SkipReason:
    """Why a step or turn cannot be sent to a candidate."""

    reason: str


def build_question(run: Run, step: Step, candidate: Candidate) -> ModelQuestion | SkipReason:
    """Return the question for a candidate about this step, or why there can be none."""
    prompt = step.prompt
    if step.error is not None:
        return SkipReason("the reference's own model call did not finish")
    if prompt is None:
        return SkipReason(NO_PROMPT)
    tools = chat.parse_tools(parse_json(prompt.tools))
    if reason := next(_skip_reasons(run, step, prompt, tools), None):
        return SkipReason(reason)

    model = step.model if candidate.model == AS_RECORDED else candidate.model
    if model is None:
        return SkipReason("the step's model was not recorded, so the control has none to ask")
    prompt = replace(prompt, was_cached=_was_cached_unasked(run, step, prompt))
    try:
        return ModelQuestion(edit_prompt(prompt, candidate), model)
    except TextNotFound as error:
        return SkipReason(str(error))


def uses_cache(step: Step) -> bool:
    """Return whether the reference's provider read this step from its cache, or wrote it there."""
    return bool(step.usage and step.usage.cache_read_tokens + step.usage.cache_write_tokens)


def load_whole_runs(
    warehouse: Warehouse, trace_ids: Collection[str]
) -> dict[str, tuple[Run, Trace]]:
    """Return the runs of these traces by id, each with its trace and its steps' prompts.

    Where the provider kept a step's history, it is restored from the earlier steps if possible.
    """
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, trace_ids), traces, keep_prompts=True)
    runs = {run.run_id: (run, trace) for trace in traces.values() for run in trace.runs}
    links = [step.link for run, _ in runs.values() for step in run.steps if step.link]
    if not any(link.continues for link in links):
        return runs

    wanted = {
        "responses": [link.previous_id for link in links if link.previous_id],
        "conversations": [link.conversation for link in links if link.conversation],
    }
    found = with_tables(
        warehouse, ["responses"], lambda connection: rows(connection, "earlier_responses", **wanted)
    )
    earlier = {row["trace_id"] for row in found} - traces.keys()
    load_traces(warehouse, locate_traces(warehouse, earlier), traces, keep_prompts=True)
    steps = [step for trace in traces.values() for run in trace.runs for step in run.steps]
    whole = _restore_histories(steps)
    return {
        run_id: (replace(run, steps=tuple(whole.get(id(step), step) for step in run.steps)), trace)
        for run_id, (run, trace) in runs.items()
    }


def _skip_reasons(
    run: Run, step: Step, prompt: Prompt, tools: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """Yield each reason why the step cannot be asked again faithfully and safely."""
    if prompt.gap:
        yield prompt.gap
    if step.link and step.link.continues:
        yield KEPT_ELSEWHERE
    if step.decision is None:
        yield NO_REPLY
    if not prompt.messages:
        yield "the step had no messages before it"
    only_named = any(tool["type"] == UNDEFINED_TOOL for tool in tools)
    is_unreadable = prompt.tools and not tools and parse_json(prompt.tools) is None
    if only_named or is_unreadable or (not tools and _has_undefined_tools(run)):
        yield "the tool definitions were not recorded"
    for tool in tools:
        if tool["type"] != "function":
            yield f"the request offered a hosted tool ({tool['type']}), which could act for real"
    requested_ids: set[str | None] = set()
    for message in prompt.messages:
        for part in message.parts:
            if isinstance(part, Opaque):
                yield f"the context holds a part that cannot be sent again ({part.type})"
        if message.role == "assistant" and message.results:
            yield "the context holds a call of a hosted tool"
        requested_ids.update(request.id for request in message.requests)
        if any(result.id not in requested_ids for result in message.results):
            yield "the context holds a tool result without its call, so it is not the whole history"


def _was_cached_unasked(run: Run, step: Step, prompt: Prompt) -> bool:
    """Return whether the step was cached although no cache point was recorded.

    A provider that caches by itself may show it only at a later step.
    """
    if not prompt.extras.keys().isdisjoint(MARKS):
        return False
    needs_points = prompt.api in ("anthropic", "bedrock") or "claude" in (step.model or "")
    return any(map(uses_cache, [step] if needs_points else run.steps))


def _has_undefined_tools(run: Run) -> bool:
    """Return whether a step called a tool although no tool definitions were recorded.

    The steps that only replied were then offered that tool too.
    """
    return any(
        step.decision and step.decision.requests and step.prompt and not step.prompt.tools
        for step in run.steps
    )


def _restore_histories(steps: Iterable[Step]) -> dict[int, Step]:
    """Return the steps whose history was found, keyed by the `id` of the step each replaces."""
    rebuilt: dict[int, Step] = {}
    by_response: dict[str | None, Step] = {}
    by_conversation: dict[str | None, list[Step]] = defaultdict(list)
    for step in sorted(steps, key=lambda outcome: outcome.started_ns or 0):
        link, prompt = step.link, step.prompt
        if link is None:
            continue
        if link.continues and prompt is not None:
            earlier_steps = by_conversation[link.conversation]
            before = by_response.get(link.previous_id) if link.previous_id else None
            before = earlier_steps[-1] if link.conversation and earlier_steps else before
            # A conversation can be older than the recording, or be filled by other calls.
            opens = (
                link.conversation and not earlier_steps and accounts_for_its_tokens(step, prompt)
            )
            whole = prompt if opens else _continued_prompt(before, prompt)
            if whole is not None:
                original = step
                step = replace(step, prompt=whole, link=replace(link, continues=False))
                rebuilt[id(original)] = step
        if link.response_id:
            by_response[link.response_id] = step
        if link.conversation and step.error is None:
            by_conversation[link.conversation].append(step)
    return rebuilt


def _continued_prompt(before: Step | None, prompt: Prompt) -> Prompt | None:
    """Return `prompt` with the history of the step before it, or None if that is unknown.

    A response keeps its input and output for the next one, but not its instructions. A thread of
    Anthropic's keeps the instructions and the tools too.
    """
    if before is None or before.prompt is None or before.decision is None:
        return None
    if before.link and before.link.continues:
        return None
    if prompt.api == "anthropic":
        new = prompt.messages[prompt.instructions :]
        return replace(
            prompt,
            messages=(*before.prompt.messages, before.decision, *new),
            tools=before.prompt.tools,
            gap=prompt.gap or before.prompt.gap,
            instructions=before.prompt.instructions,
        )
    kept = before.prompt.messages[before.prompt.instructions :]
    head = prompt.messages[: prompt.instructions]
    if not head and (
        repeated := _leading_system_messages(prompt.messages)
    ) == _leading_system_messages(kept):
        # Some instrumentation records the instructions as the first message.
        head, kept = repeated, kept[len(repeated) :]
    messages = (*head, *kept, before.decision, *prompt.messages[len(head) :])
    return replace(prompt, messages=messages, gap=prompt.gap or before.prompt.gap)


def _leading_system_messages(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(itertools.takewhile(lambda message: message.role == "system", messages))
