"""Rebuild the history that the Responses API kept, from the steps that it came from."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from shadowloop.analytics.queries import rows, with_tables
from shadowloop.assembly.assembler import places_of
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.resent_history import accounts_for_its_tokens
from shadowloop.assembly.traces import Trace, load_traces
from shadowloop.records.messages import Message, Prompt
from shadowloop.records.runs import Run, Step


def load_whole_runs(derived: Derived, trace_ids: Collection[str]) -> dict[str, tuple[Run, Trace]]:
    """The traces' runs by id, each step with the whole of its prompt where that can be had."""
    traces: dict[str, Trace] = {}
    load_traces(derived, places_of(derived, trace_ids), traces, keep_prompts=True)
    runs = {run.run_id: (run, trace) for trace in traces.values() for run in trace.runs}
    links = [step.link for run, _ in runs.values() for step in run.steps if step.link]
    if not any(link.continues for link in links):
        return runs

    wanted = {
        "responses": [link.previous_id for link in links if link.previous_id],
        "conversations": [link.conversation for link in links if link.conversation],
    }
    found = with_tables(
        derived, ["responses"], lambda connection: rows(connection, "earlier_responses", **wanted)
    )
    earlier = {row["trace_id"] for row in found} - traces.keys()
    load_traces(derived, places_of(derived, earlier), traces, keep_prompts=True)
    steps = [step for trace in traces.values() for run in trace.runs for step in run.steps]
    whole = rebuild(steps)
    return {
        run_id: (replace(run, steps=tuple(whole.get(id(step), step) for step in run.steps)), trace)
        for run_id, (run, trace) in runs.items()
    }


def rebuild(steps: Iterable[Step]) -> dict[int, Step]:
    """The steps whose history was found, keyed by the `id` of the step that each replaces."""
    rebuilt: dict[int, Step] = {}
    by_response: dict[str | None, Step] = {}
    by_conversation: dict[str | None, list[Step]] = defaultdict(list)
    for step in sorted(steps, key=lambda each: each.started_ns or 0):
        link, prompt = step.link, step.prompt
        if link is None:
            continue
        if link.continues and prompt is not None:
            said = by_conversation[link.conversation]
            before = by_response.get(link.previous_id) if link.previous_id else None
            before = said[-1] if link.conversation and said else before
            # A conversation can be older than the recording, or be filled by other calls.
            opens = link.conversation and not said and accounts_for_its_tokens(step, prompt)
            whole = prompt if opens else _after(before, prompt)
            if whole is not None:
                original = step
                step = replace(step, prompt=whole, link=replace(link, continues=False))
                rebuilt[id(original)] = step
        if link.response_id:
            by_response[link.response_id] = step
        if link.conversation and step.error is None:
            by_conversation[link.conversation].append(step)
    return rebuilt


def _after(before: Step | None, prompt: Prompt) -> Prompt | None:
    """A response keeps its input and output for the next one, but not its instructions."""
    if before is None or before.prompt is None or before.decision is None:
        return None
    if before.link and before.link.continues:
        return None
    kept = before.prompt.messages[before.prompt.instructions :]
    head = prompt.messages[: prompt.instructions]
    if not head and (repeated := _opening(prompt.messages)) == _opening(kept):
        # Some instrumentation records the instructions as the first message.
        head, kept = repeated, kept[len(repeated) :]
    messages = (*head, *kept, before.decision, *prompt.messages[len(head) :])
    return replace(prompt, messages=messages, gap=prompt.gap or before.prompt.gap)


def _opening(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(itertools.takewhile(lambda message: message.role == "system", messages))
