"""What a `shadow` command is expected to cost, from the tokens of the recorded steps."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import orjson

from shadowloop.records.errors import counted
from shadowloop.records.messages import Usage, estimate_text_tokens, estimate_tokens
from shadowloop.records.prices import assumed_price_note, usd_text
from shadowloop.rules.prices import PriceList, assumed_cost_usd
from shadowloop.server.analytics.notes import read_budgets
from shadowloop.server.analytics.queries import Queries, Row, with_tables
from shadowloop.server.candidates.requests import load_whole_runs
from shadowloop.server.config.candidates import AS_RECORDED, EndpointSettings
from shadowloop.server.facts.outcomes import utc_day
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import Experiment
from shadowloop.server.shadowing.plan import ShadowPlan

_SQL = Queries("shadowloop.server.shadowing")

_RUNS_TO_MEASURE = 32
# These are rough sizes in tokens. The first is for a reply of which nothing was recorded.
_REPLY = 100
_JUDGE_TASK, _JUDGE_ANSWER, _MAX_JUDGE_CONTEXT = 350, 60, 6000


@dataclass
class CostEstimate:
    """The cost of a plan in US dollars, if it is carried out to its end."""

    first_draws_usd: dict[str, float] = field(default_factory=dict)
    """The cost of asking each step once, by the title of the candidate or the control."""
    more_draws_usd: float = 0.0
    """The most that further draws can add."""
    judge_usd: float = 0.0
    """The cost of one question about each run's reply, for each side."""
    more_judge_usd: float = 0.0
    """The most that the judge adds if every step differs."""
    assertions_usd: float = 0.0
    """The cost of applying the judged assertions to each run and its shadows."""
    unpriced_models: set[str] = field(default_factory=set)

    @property
    def expected_usd(self) -> float:
        return sum(self.first_draws_usd.values()) + self.judge_usd + self.assertions_usd

    @property
    def highest_usd(self) -> float:
        return self.expected_usd + self.more_draws_usd + self.more_judge_usd


def estimate_cost(warehouse: Warehouse, plan: ShadowPlan) -> CostEstimate:
    """Return the plan's cost, if each answer is as long as the recorded one."""
    estimate, prices, target = (
        CostEstimate(),
        PriceList(warehouse.config.prices),
        plan.experiments[0],
    )
    settings = warehouse.config.agent(target.agent)
    judge = settings.judge or settings.reply_judges.get(target.name)

    def cost_usd(endpoint: EndpointSettings, recorded: str | None, usage: Usage) -> float:
        # A whole agent's model is not known before it runs.
        model = recorded if endpoint.model in (None, AS_RECORDED) else endpoint.model
        provider = endpoint.base_url if endpoint.model else None
        usd = prices.estimated_usd(usage, model, time_ns=time.time_ns(), provider=provider)
        if usd is None and model:
            estimate.unpriced_models.add(model)
        return assumed_cost_usd(usage) if usd is None else usd

    for experiment, runs in zip(plan.experiments, plan.runs, strict=True):
        groups = list(_step_groups(warehouse, experiment, runs))
        steps = sum(count for _, count in groups)
        has_control = experiment.is_control or len(plan.experiments) > 1
        first_usd = 0.0
        for group, count in groups:
            model, output = group["model"], group["output_tokens"]
            context = max(group["input_tokens"] + _added_tokens(experiment, plan), 1)
            usage = Usage(context, output, min(group["cached_tokens"], context))
            if model or experiment.candidate.model != AS_RECORDED:
                first_usd += count * cost_usd(experiment.candidate, model, usage)
            if judge and (model or judge.model != AS_RECORDED):
                question = _JUDGE_TASK + 2 * output
                same_usd = cost_usd(judge, model, Usage(question, _JUDGE_ANSWER))
                question += min(context, _MAX_JUDGE_CONTEXT)
                better_usd = 2 * cost_usd(judge, model, Usage(question, _JUDGE_ANSWER))
                expected_usd = min(len(runs) / steps, 1) * same_usd
                estimate.judge_usd += count * expected_usd
                estimate.more_judge_usd += count * (same_usd + better_usd - expected_usd)
            if rules := settings.assertions.judged:
                # The candidate's side also pays for the recorded run.
                calls = len(runs) * rules.sample * (2 if experiment is target else 1)
                excerpt = _JUDGE_TASK + min(context, rules.max_transcript_tokens)
                usage = Usage(excerpt, _JUDGE_ANSWER * len(rules.in_force))
                estimate.assertions_usd += calls * count / steps * cost_usd(rules, model, usage)
        estimate.first_draws_usd[experiment.title] = first_usd
        estimate.more_draws_usd += first_usd * (experiment.draws - 1) * has_control
    return estimate


def describe_cost(warehouse: Warehouse, plan: ShadowPlan) -> Iterator[str]:
    """Yield the lines that state the plan's cost, and set it against the budget."""
    estimate, target = estimate_cost(warehouse, plan), plan.experiments[0]
    runs = sum(len(conversation.run_ids) for conversation in plan.conversations)
    assumed = "unknown, and counts as " if estimate.unpriced_models else ""
    yield (
        f"Expected cost: {assumed}about {usd_text(estimate.expected_usd)} for all of "
        f"{counted(len(plan.conversations), 'conversation')} ({counted(runs, 'run')}, "
        f"{counted(plan.steps, 'step')}), and up to about {usd_text(estimate.highest_usd)}."
    )
    for title, usd in estimate.first_draws_usd.items():
        yield f"  {title}: {usd_text(usd)}"
    if estimate.more_draws_usd:
        yield f"  more draws, if a model shows noise: up to {usd_text(estimate.more_draws_usd)}"
    if estimate.judge_usd:
        most = usd_text(estimate.judge_usd + estimate.more_judge_usd)
        yield f"  the judge: {usd_text(estimate.judge_usd)}, and up to {most} if every step differs"
    if estimate.assertions_usd:
        yield f"  the judge of assertions: {usd_text(estimate.assertions_usd)}"
    yield from (f"  {assumed_price_note(model)}." for model in sorted(estimate.unpriced_models))

    own_usd = {"the judge": estimate.judge_usd, **estimate.first_draws_usd}
    own_usd["the judge of assertions"] = estimate.assertions_usd
    uses = [use for use in read_budgets(warehouse, target.agent) if use.title in own_usd]
    # What has no budget of its own is paid for by the candidate.
    for title in own_usd.keys() - {use.title for use in uses} - {target.title}:
        own_usd[target.title] += own_usd[title]
    for use in uses:
        spent_usd = use.spent_usd if use.day == utc_day(time.time_ns()) else 0.0
        left_usd = max(use.limit_usd - spent_usd, 0)
        line = f"Budget of {use.title}: {usd_text(left_usd)} of ${use.limit_usd:g} is left today."
        if (needed_usd := own_usd[use.title]) > left_usd:
            line += f" That covers about {left_usd / needed_usd:.0%}; to raise it, {use.setting}."
        yield line


def _step_groups(
    warehouse: Warehouse, experiment: Experiment, runs: Mapping[str, Row]
) -> Iterator[tuple[Row, float]]:
    """Yield each kind of recorded step that the experiment takes, and how many are pending."""
    if not runs:
        return
    run_ids = orjson.dumps(list(runs)).decode()
    groups = with_tables(warehouse, ["steps"], lambda db: _SQL.rows(db, "tokens", run_ids=run_ids))
    pending = sum(run["steps"] for run in runs.values())
    unmetered = any(not group["output_tokens"] for group in groups)
    reply_tokens = _mean_reply_tokens(warehouse, list(runs.values())) if unmetered else _REPLY
    for group in groups:
        group["output_tokens"] = group["output_tokens"] or reply_tokens
        node = group["node"] or experiment.agent
        if any(sampler.takes_step(node, group["model"]) for sampler in experiment.samplers):
            yield group, group["steps"] * pending / sum(each["steps"] for each in groups)


def _mean_reply_tokens(warehouse: Warehouse, runs: Sequence[Row]) -> int:
    """Return the mean size of the recorded answers, counted from the text of a sample of runs."""
    sample = runs[:: -(-len(runs) // _RUNS_TO_MEASURE)]
    recorded = load_whole_runs(warehouse, {run["trace_id"] for run in sample})
    steps = (step for run, _ in recorded.values() for step in run.steps)
    sizes = [estimate_tokens([step.decision]) for step in steps if step.decision]
    return round(fmean(sizes)) if sizes else _REPLY


def _added_tokens(experiment: Experiment, plan: ShadowPlan) -> int:
    """Return by how much the candidate's edits lengthen a prompt."""
    candidate = experiment.candidate
    added = [candidate.system_prompt, candidate.append_to_prompt]
    added += [edit.new for edit in candidate.replace_in_prompt]
    removed = [edit.old for edit in candidate.replace_in_prompt]
    if candidate.system_prompt is not None and plan.current_prompt:
        removed.append(plan.current_prompt.text)
    return sum(map(estimate_text_tokens, added)) - sum(map(estimate_text_tokens, removed))
