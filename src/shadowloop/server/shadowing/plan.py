"""Which stored conversations the `shadow` command takes, and in which order.

The newest come first, since they are most like tomorrow's. The gate reads conversations from the
oldest on, but its tests depend only on which of them count (see `stats/betting.py`). So any order
keeps its error rate, as long as that order is fixed before the answers are known.
"""

import difflib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from shadowloop.records.errors import InputError
from shadowloop.records.prices import table_name
from shadowloop.server.analytics.notes import why_nothing_to_mirror
from shadowloop.server.analytics.queries import Queries, Row, rows, with_tables, with_views
from shadowloop.server.candidates.prompt_edits import NOT_FOUND
from shadowloop.server.candidates.prompt_variation import VARIES, CurrentPrompt, Variation
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NO_CANDIDATE, NOT_SERVED, TRUNCATED, UNAVAILABLE
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import CONTROL, Experiment, ServeFilter, controls_of
from shadowloop.server.shadowing.pending import pending_runs
from shadowloop.server.shadowing.recorded_prompts import check_replacements, read_current_prompt

_SQL = Queries("shadowloop.server.shadowing")


class PlannedConversation(NamedTuple):
    """The runs of one conversation that the candidate or its control has yet to answer."""

    run_ids: Sequence[str]
    is_begun: bool
    can_be_judged: bool
    """False while the gate would wait for it, or for an earlier one, to end."""


@dataclass(frozen=True)
class ShadowPlan:
    """The work of one `shadow` command."""

    experiments: Sequence[Experiment]
    """The one that was named, and then its control."""
    runs: Sequence[Mapping[str, Row]]
    """For each experiment, its pending runs by id."""
    conversations: Sequence[PlannedConversation]
    left_out: Counter[str]
    """The runs that the first experiment does not get, by the reason."""
    retryable: Sequence[str]
    current_prompt: CurrentPrompt | None
    """The prompt that the candidate's `system_prompt` stands in for, if that had to be checked."""

    @property
    def steps(self) -> int:
        """How many steps the first experiment gets."""
        return sum(run["steps"] for run in self.runs[0].values())


def plan_shadow(
    warehouse: Warehouse,
    agent: str,
    name: str,
    *,
    since: datetime | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
) -> ShadowPlan:
    """Return the work that a candidate has left. It needs no key, and calls no model.

    Raises `InputError` for a wrong name, and for a prompt that does not fit the recorded ones.
    """
    known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
    if reason := why_nothing_to_mirror(agent, warehouse.config, known):
        raise InputError(reason)
    reference = next(
        row["version"] for row in known if row["agent"] == agent and row["is_reference"]
    )
    experiments = _experiments_named(warehouse.config, agent, name, reference)
    target, since_s = experiments[0], since.timestamp() if since else None
    retryable = ["over_budget", NO_CANDIDATE]
    retryable += [VARIES] if retry_failed or target.candidate.discard_varying_prompts else []
    retryable += ("failed", NOT_SERVED, TRUNCATED, NOT_FOUND) if retry_failed else ()
    current_prompt = _check_prompt(warehouse, target, since_s)

    left_out, serve_filter = Counter[str](), ServeFilter(warehouse)
    pending = []
    for experiment in experiments:
        runs, reasons = _pending(warehouse, experiment, target, serve_filter, retryable)
        pending.append(runs)
        left_out += reasons if experiment is target else Counter()
    run_ids: dict[str, dict[str, None]] = defaultdict(dict)
    for run in (run for runs in pending for run in runs):
        run_ids[run["conversation_key"]][run["run_id"]] = None

    names = {"agent": agent, "candidate": target.name, "definition": target.candidate.definition}
    newest_first = with_tables(
        warehouse,
        ["conversations", "agents", "pair_summaries"],
        lambda tables: _SQL.rows(tables, "conversations", **names, since_s=since_s),
    )
    if current_prompt and (after_s := current_prompt.after_s) is not None:
        past = [row["conversation_key"] for row in newest_first if row["began_s"] < after_s + 1e-6]
        # Transcripts without times all begin at once. The guard then tells them apart.
        for key in past if len(past) < len(newest_first) else ():
            left_out["they have the prompt of a past release"] += len(run_ids.pop(key, ()))
    limits = warehouse.config.agent(agent).gate
    conversations = within_limit(in_order(newest_first, run_ids, limits, time.time()), limit)
    chosen = {run_id for conversation in conversations for run_id in conversation.run_ids}
    by_id = [{run["run_id"]: run for run in runs if run["run_id"] in chosen} for runs in pending]
    return ShadowPlan(experiments, by_id, conversations, +left_out, retryable, current_prompt)


def in_order(
    newest_first: Sequence[Row],
    run_ids: Mapping[str, Mapping[str, None]],
    limits: GateLimits,
    now_s: float,
) -> list[PlannedConversation]:
    """Return the conversations that have pending runs, with those first that the gate can count.

    The gate waits for one that is half done, so that is finished first. It also waits for one that
    may go on. That comes last, with all that began after it: to leave out only the open ones would
    favour short conversations.
    """

    def is_open(row: Row) -> bool:
        return bool(row["can_continue"] and row["active_s"] > now_s - limits.settle_after_s)

    awaited_s = (row["began_s"] for row in newest_first if is_open(row))
    first_open_s = min(
        (began_s for began_s in awaited_s if began_s > now_s - limits.longest_wait_s),
        default=math.inf,
    )
    planned = [
        PlannedConversation(
            list(run_ids[row["conversation_key"]]),
            row["is_begun"],
            can_be_judged=not is_open(row) and row["began_s"] <= first_open_s,
        )
        for row in newest_first
        if row["conversation_key"] in run_ids
    ]
    return sorted(planned, key=lambda each: (not each.is_begun, not each.can_be_judged))


def within_limit(
    conversations: Sequence[PlannedConversation], max_runs: int | None
) -> Sequence[PlannedConversation]:
    """Return the first conversations that have at most so many runs, and at least one."""
    runs = 0
    for count, conversation in enumerate(conversations):
        runs += len(conversation.run_ids)
        if max_runs is not None and runs > max_runs:
            return conversations[: max(count, 1)]
    return conversations


def _check_prompt(
    warehouse: Warehouse, target: Experiment, since_s: float | None
) -> CurrentPrompt | None:
    if target.candidate.replace_in_prompt:
        check_replacements(warehouse, target, since_s)
    if not target.candidate.needs_constant_prompt:
        return None
    found = read_current_prompt(warehouse, target, since_s)
    if isinstance(found, Variation):
        release = "If the prompt was edited, give that option with --since the time of the edit."
        raise InputError(f"{found.refusal()} {release}")
    return found


def _pending(
    warehouse: Warehouse,
    experiment: Experiment,
    target: Experiment,
    serve_filter: ServeFilter,
    retryable: Sequence[str],
) -> tuple[list[Row], Counter[str]]:
    """Return the runs that a command may give to an experiment, and why others are left out."""
    bounds = {"unsettled": [UNAVAILABLE, *retryable], "after_revision": 0, "ended_after_us": None}
    found, left_out = with_tables(
        warehouse,
        ["runs", "agents", "shadow_steps"],
        lambda tables: pending_runs(tables, experiment, **bounds),
    )
    if not target.is_control:
        found = [run for run in found if target.why_left_out(run) is None]
    runs = serve_filter.unclaimed(experiment.digest(warehouse.config), found)
    left_out["`serve` is mirroring them"] = len(found) - len(runs)
    return runs, left_out


def _experiments_named(
    config: Config, agent: str, name: str, reference: str | None
) -> list[Experiment]:
    """Return the experiment with this name, and then its control."""
    candidates = config.agent(agent).candidates
    controls = controls_of(agent, config, reference)
    if name in candidates:
        own_controls = (
            replace(control, preferred_payer=name) for control in controls if name in control.peers
        )
        return [Experiment(agent, name, candidates[name]), *own_controls]
    if controls and name in (CONTROL, reference):
        return controls
    close_matches = difflib.get_close_matches(name, candidates, n=1)
    advice = (
        f'did you mean "{close_matches[0]}"?'
        if close_matches
        else f"add {table_name('agents', agent, 'candidates', name)} with a model or an entry, or "
        "give the options that describe it, such as --model"
    )
    raise InputError(f'the configuration has no candidate "{name}" for agent "{agent}"; {advice}')
