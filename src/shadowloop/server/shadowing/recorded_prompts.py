"""The checks of a candidate's prompt against a sample of the reference's recorded prompts."""

import asyncio
import itertools
import time
from collections.abc import Iterator

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Prompt
from shadowloop.records.runs import Run, Step
from shadowloop.server.analytics.queries import Queries, Row, with_whole_tables
from shadowloop.server.candidates.prompt_edits import TextNotFound, edit_prompt
from shadowloop.server.candidates.prompt_variation import (
    KEEP_OR_DISCARD,
    SETTLED_CONVERSATIONS,
    VARIES,
    ConversationPrompts,
    CurrentPrompt,
    Variation,
    current_prompt,
    system_text,
)
from shadowloop.server.candidates.requests import load_whole_runs
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import Experiment

_SQL = Queries("shadowloop.server.shadowing")
_EARLIER_CONVERSATIONS = 30
_RUNS_PER_BATCH = 32
_RECHECK_S = 30.0


def read_current_prompt(
    warehouse: Warehouse, experiment: Experiment, since_s: float | None = None
) -> CurrentPrompt | Variation | None:
    """Return the reference's one system prompt, two that differ, or None if none is recorded.

    It also reads what came before `since_s`, because one day's prompts all have the same date.
    """
    sampled = _sampled_prompts(warehouse, experiment, None)
    conversations = [
        ConversationPrompts(
            tuple(dict.fromkeys(system_text(prompt.messages) for _, prompt in group)), began_s
        )
        for (_, began_s), group in itertools.groupby(
            sampled, lambda pair: (pair[0]["conversation_key"], pair[0]["began_s"])
        )
    ]
    return current_prompt(conversations, since_s) if conversations else None


def check_replacements(warehouse: Warehouse, experiment: Experiment, since_s: float | None) -> None:
    """Raise `InputError` if the candidate's replacements fit none of the sampled prompts."""
    problem = None
    for _, prompt in _sampled_prompts(warehouse, experiment, since_s):
        try:
            edit_prompt(prompt, experiment.candidate)
        except TextNotFound as error:
            problem = problem or error
        else:
            return
    if problem:
        raise InputError(
            f"{problem}. It must match exactly, with its case and line breaks. The page of a run "
            "shows the prompt as it was recorded."
        )


class ReplacementGuard:
    """Keeps a candidate's `system_prompt` from the steps in which it would discard something."""

    def __init__(self, warehouse: Warehouse, experiment: Experiment) -> None:
        self._warehouse = warehouse
        self._experiment = experiment
        self._found: CurrentPrompt | Variation | None = None
        self._recheck_at_s = 0.0
        self._lock = asyncio.Lock()

    def accept(self, current: CurrentPrompt) -> None:
        """Take this as the current prompt, and read no other from the store."""
        self._found, self._recheck_at_s = current, float("inf")

    async def why_refused(self, run: Run, step: Step) -> str | None:
        """Return why the step's prompt must not be replaced, or None if it may be."""
        prompt = _whole_prompt(self._experiment, run, step)
        if not (prompt and self._experiment.candidate.needs_constant_prompt):
            return None
        text = system_text(prompt.messages)
        async with self._lock:
            # The agent may have had a release since, but to find out is too slow for every step.
            if not self._is_current(text) and time.monotonic() >= self._recheck_at_s:
                self._found = await asyncio.to_thread(
                    read_current_prompt, self._warehouse, self._experiment
                )
                self._recheck_at_s = time.monotonic() + _RECHECK_S if self._found else 0.0
        if self._found is None or self._is_current(text):
            return None
        found = self._found
        variation = found if isinstance(found, Variation) else Variation(found.text, text)
        # This is stored and logged, so it must not quote another user's conversation.
        return f"{VARIES}: {variation.place}, as `shadow --estimate` shows. {KEEP_OR_DISCARD}"

    def _is_current(self, text: str) -> bool:
        return isinstance(self._found, CurrentPrompt) and self._found.text == text


def _sampled_prompts(
    warehouse: Warehouse, experiment: Experiment, since_s: float | None
) -> Iterator[tuple[Row, Prompt]]:
    """Yield the prompts that the candidate would get in the sample, each with its run's row."""
    sizes = {"newest": SETTLED_CONVERSATIONS, "earlier": _EARLIER_CONVERSATIONS}
    candidate = experiment.candidate.model_copy(update={"sample": 1.0})
    labelled = Experiment(experiment.agent, experiment.name, candidate)
    found = with_whole_tables(
        warehouse,
        ["runs", "agents"],
        lambda db: _SQL.rows(db, "prompt_sample", agent=experiment.agent, since_s=since_s, **sizes),
    )
    chosen = [row for row in found if labelled.why_left_out(row) is None]
    for first in range(0, len(chosen), _RUNS_PER_BATCH):
        batch = chosen[first : first + _RUNS_PER_BATCH]
        recorded = load_whole_runs(warehouse, {row["trace_id"] for row in batch})
        for row in (row for row in batch if row["run_id"] in recorded):
            run, _ = recorded[row["run_id"]]
            prompts = (_whole_prompt(experiment, run, step) for step in reversed(run.steps))
            yield from ((row, prompt) for prompt in prompts if prompt)


def _whole_prompt(experiment: Experiment, run: Run, step: Step) -> Prompt | None:
    """Return the step's prompt, if the candidate takes the step and all of it was recorded."""
    is_taken = experiment.candidate.takes_step(step.node or run.agent, step.model)
    is_cut = step.prompt is None or step.prompt.gap or (step.link and step.link.continues)
    return step.prompt if is_taken and not is_cut else None
