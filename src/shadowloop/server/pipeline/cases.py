"""Comparing all the trials and shadows of one case."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import orjson
import pyarrow as pa

from shadowloop.records.runs import SIDE_EFFECT_RULES, TRIP_RULES
from shadowloop.rules.comparison.calls import compare, is_same_call
from shadowloop.server.comparison.decisions import UNJUDGED
from shadowloop.server.comparison.divergence import merge_scores
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.pipeline.operators import with_matched_columns
from shadowloop.server.pipeline.pair_summaries import PairSummary, decision_fields, merge_summaries
from shadowloop.server.pipeline.pairs import (
    OpenDifference,
    OpenQuestions,
    Pair,
    PairComparison,
    PairDecisions,
    PairSide,
    QuestionLocation,
    Timing,
    build_pair,
    compare_first_draw,
    first_divergent_step,
    latest_reviews,
    open_differences,
    score,
    with_details,
)
from shadowloop.server.pipeline.references import case_columns
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.run_summaries import RunSummary, Write
from shadowloop.server.pipeline.trials import Trial, add_trial_rows, group_trials

# The key is the reference's turn less the shadow's.
_TIMINGS: dict[int, Timing] = {1: "premature", -1: "deferred"}
_MAX_DRAWS = 8  # Each is compared with every trial of the reference, and more add little.
# What a shadow shows by itself. Beside an operator, these are taken from its mirrored pair.
_OWN_FAULTS = (UNJUDGED, "added_refusals", "fewer_refusals", "added_cut_replies")


class CaseEntry(NamedTuple):
    """A run's summary under its case. It stays encoded until it is needed."""

    case_key: str
    agent: str
    summary: RunSummary | str

    def encoded(self) -> "CaseEntry":
        return (
            self if isinstance(self.summary, str) else self._replace(summary=self.summary.encode())
        )

    def decoded(self) -> RunSummary:
        return RunSummary.decode(self.summary) if isinstance(self.summary, str) else self.summary


class CaseRuns(NamedTuple):
    """Every run of one case, and the version that is their reference."""

    revision: int
    reference: str | None
    runs: list[CaseEntry]


def compare_cases(cases: Iterable[CaseRuns], config: Config) -> dict[str, pa.Table]:
    """Return the rows of these cases: their trials, pairs and summaries."""
    rows = Rows()
    for revision, reference, runs in cases:
        rows.revision = revision
        agent = config.agent(runs[0].agent)
        stored = [run.decoded() for run in runs]
        summaries = [with_matched_columns(run, stored, agent) for run in stored]
        trials = group_trials(run for run in summaries if not run.shadow)
        rows.add("index", case_key=runs[0].case_key, **case_columns(trials))
        for trial in trials:
            add_trial_rows(rows, trial)
        if len(summaries) > 1 or summaries[0].pairs:
            CaseComparer(rows, summaries, agent).add_rows(trials, reference)
    return rows.as_arrow()


class CaseComparer:
    """Adds one case's rows of `comparisons`, `pair_summaries` and `judge_questions`."""

    def __init__(self, rows: Rows, runs: Sequence[RunSummary], agent: AgentConfig) -> None:
        self._rows = rows
        self._agent = agent
        self._reviews = latest_reviews(review for run in runs for review in run.reviews)
        answers = {key: answer for run in runs for key, answer in run.answers.items()}
        # A trial has no endpoint, so only a configured judge can take it.
        self._questions = OpenQuestions(answers, has_judge=agent.judge is not None)
        self._shadows: dict[str, list[RunSummary]] = defaultdict(list)
        for run in runs:
            if run.shadow:
                self._shadows[run.shadow.run_id].append(run)

    def add_rows(self, trials: Sequence[Trial], reference_version: str | None) -> None:
        """Compare each trial with the reference's first, and each shadow with what it mirrors."""
        complete = [trial for trial in trials if trial.is_complete]
        by_version: dict[str | None, list[Trial]] = defaultdict(list)
        for trial in trials:
            # A candidate's trial that never ends must not be left out as if it had agreed.
            if trial.is_complete or trial.first.version not in (reference_version, None):
                by_version[trial.first.version].append(trial)
        human = next((trial for trial in complete if trial.first.by_human), None)
        model = next((trial for trial in complete if not trial.first.by_human), None)
        if references := by_version.pop(reference_version, None):
            self._add_trials(references, by_version.values())
        elif human and model and not self._agent.reference:
            # A deploy must not take away what is known of the versions before it.
            self._add_pair(model, human)
        for trial in trials:
            self._add_shadows(trial, None if trial is human else human)
        for question in self._questions.open_rows:
            self._rows.add("judge_questions", **question)

    def _add_trials(self, references: Sequence[Trial], versions: Iterable[list[Trial]]) -> None:
        """Add the pairs of recorded trials. The reference's further trials are the control."""
        reference, *further = references
        of_control = [self._add_pair(reference, trial) for trial in further]
        # A control that failed says nothing about noise.
        controls = [
            (trial, *found)
            for trial, found in zip(further, of_control, strict=True)
            if not trial.has_failed
        ]
        control = _with_draws([compared for _, compared, _ in controls]) if controls else None
        for trials in versions:
            compared = [self._add_pair(reference, trial) for trial in trials]
            if trials[0].first.by_human:
                continue  # Operators are what a candidate is held to, and never one themselves.
            candidate = _with_draws([comparison for comparison, _ in compared])
            summary = PairSummary(
                reference=reference.first.version,
                candidate=trials[0].first.version,
                mode="run",
                candidate_run_ids=(trials[0].first.run_id,),
                further_run_ids=tuple(trial.first.run_id for trial in trials[1:]),
                control_run_ids=tuple(trial.first.run_id for trial in further),
                has_control=control is not None,
                control_problem="it failed" if further and not control else None,
                scores=merge_scores(score(candidate, control and control.draws, self._agent)),
                differences=compared[0][1],
                control_differences=controls[0][2] if controls else (),
                **decision_fields([candidate], [control] if control else []),
            )
            summary = _with_trial_figures(summary, references, trials)
            self._add_summary(summary, trials[0], (*references, *trials))

    def _add_shadows(self, trial: Trial, human: Trial | None) -> None:
        shadows = [shadow for run in trial.runs for shadow in self._shadows[run.run_id]]
        for pair in _with_timing(shadows, trial, self._agent):
            self._rows.add_pair(pair)
        whole = {
            (shadowed.first.version, shadowed.first.shadow.definition): shadowed
            for shadowed in _shadow_trials(shadows, trial)
            if shadowed.first.shadow
        }
        beside_human = set()
        for summary, untaken in _merged_summaries(trial):
            self._add_summary(summary, trial, [trial], untaken)
            key = summary.candidate, summary.definition or ""
            if human and key not in beside_human:
                beside_human.add(key)
                summary = self._beside_operator(summary, human, whole.get(key))
                if not trial.first.by_human:  # An operator's own transcript has its row above.
                    self._add_summary(summary, trial, [trial], untaken)

    def _beside_operator(
        self, mirrored: PairSummary, human: Trial, shadowed: Trial | None
    ) -> PairSummary:
        """Return the summary with the operator's writes and handoffs in place of the run's."""
        summary = mirrored.without_control()
        scores = [own for own in summary.scores if own.aspect.limit in _OWN_FAULTS]
        differences: tuple[OpenDifference, ...] = ()
        if shadowed:
            compared, differences = self._add_pair(human, shadowed)
            scores += score(compared, None, self._agent)
            decided = decision_fields([compared], [])
        else:
            decided = decision_fields([], [])
            # Its unjudged steps count, although nothing can be compared.
            decided["decisions"] = int(bool(scores))
        return replace(
            summary,
            reference=human.first.version,
            candidate_run_ids=(shadowed.first.run_id,) if shadowed else (),
            awaits_control=False,
            scores=merge_scores(scores),
            differences=differences,
            **decided,
        )

    def _add_pair(
        self, reference: Trial, candidate: Trial
    ) -> tuple[PairComparison, tuple[OpenDifference, ...]]:
        first, shadow = candidate.first, candidate.first.shadow
        choices = {path for run in (*reference.runs, *candidate.runs) for path in run.choices}
        location = QuestionLocation(
            agent=first.agent,
            candidate=first.version,
            definition=shadow.definition if shadow else None,
            run_id=shadow.run_id if shadow else first.run_id,
            reference_run_id=reference.first.run_id,
            step=1,
        )
        needs_opinion = first.version != reference.first.version and None in (
            reference.success,
            candidate.success,
        )
        compared = compare_first_draw(
            PairDecisions(location, reference.decision, [candidate.decision], choices),
            self._agent,
            self._questions,
            asks_quality=needs_opinion and not first.by_human,
        )
        pair = with_details(_pair(reference, candidate, self._agent, choices), [compared])
        if candidate.is_complete or shadow:
            self._rows.add_pair(pair)
        later_turns = (*reference.runs[1:], *candidate.runs[1:])
        grew_ns = max((run.received_ns for run in later_turns), default=0)
        return compared, open_differences(pair, [compared], self._reviews, grew_ns)

    def _add_summary(
        self,
        summary: PairSummary,
        trial: Trial,
        involved: Sequence[Trial],
        untaken: Sequence[RunSummary] = (),
    ) -> None:
        """Add a summary's row, named for the recorded `trial` among all those `involved`."""
        runs = [run for member in involved for run in member.runs]
        self._rows.add(
            "pair_summaries",
            agent=trial.first.agent,
            case_id=trial.first.case,
            trial_id=trial.first.run_id,
            began_ns=max(trial.began_ns, involved[0].began_ns),
            active_ns=max(run.active_ns for run in runs),
            has_times=trial.first.has_times,
            can_continue=any(run.can_continue or not run.complete for run in runs),
            labels=orjson.dumps(involved[0].labels | trial.labels).decode(),
            untaken_runs=[
                {"labels": orjson.dumps(run.labels).decode(), "steps": run.steps} for run in untaken
            ],
            **summary.columns(),
        )


def _with_draws(trials: Sequence[PairComparison]) -> PairComparison:
    """Return one version's first trial, with its further trials as further draws."""
    first, *further = trials[:_MAX_DRAWS]
    draws = [compared.decisions.draws[0] for compared in (first, *further)]
    return first._replace(
        decisions=first.decisions._replace(draws=draws),
        further=[compared.differences for compared in further],
    )


def _with_trial_figures(
    summary: PairSummary, references: Sequence[Trial], trials: Sequence[Trial]
) -> PairSummary:
    """Add the safety figures of a recorded version and of the reference, as means of trials."""

    def mean(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    def broke_assertion(side: Sequence[Trial]) -> float:
        return fmean(any(run.assertions for run in trial.runs) for trial in side)

    runs = [run for trial in trials for run in trial.runs]
    successes = [trial.success for trial in trials]
    return replace(
        summary,
        # A harness may label only the trials that get to the end, which are the better ones.
        success=None if None in successes else mean(successes),
        reference_success=mean(trial.success for trial in references),
        failed=fmean(trial.has_failed for trial in trials),
        reference_failed=fmean(trial.has_failed for trial in references),
        tripped=fmean(trial.broke_any(TRIP_RULES) for trial in trials),
        reference_tripped=fmean(trial.broke_any(TRIP_RULES) for trial in references),
        cost_usd=mean(trial.cost_usd for trial in trials),
        reference_cost_usd=mean(trial.cost_usd for trial in references),
        model_s=mean(trial.model_s for trial in trials),
        reference_model_s=mean(trial.model_s for trial in references),
        runs=len(runs) / len(trials),
        timed_steps=sum(run.steps for run in runs) / len(trials),
        broke_assertion=broke_assertion(trials),
        control_broke_assertion=broke_assertion(references),
        assertions=tuple(rule for run in runs for rule in run.assertions),
        findings=tuple(rule for run in runs for rule in run.findings),
        blocked_runs=sum(not set(run.findings).isdisjoint(SIDE_EFFECT_RULES) for run in runs),
    )


def _merged_summaries(trial: Trial) -> Iterator[tuple[PairSummary, list[RunSummary]]]:
    """Yield each candidate's summary of the trial, and the later runs that it has yet to take."""
    groups: dict[object, dict[str, dict[str | None, PairSummary]]] = defaultdict(dict)
    for run in trial.runs:
        for pair in run.pairs:
            of_runs = groups[pair.reference, pair.candidate, pair.definition]
            of_runs.setdefault(run.run_id, {})[pair.control_definition] = pair
    for of_runs in groups.values():
        controls: list[str | None] = [
            *sorted({key for by_control in of_runs.values() for key in by_control if key})
        ]
        first = next(run for run in trial.runs if run.run_id in of_runs)
        untaken = [
            run
            for run in trial.runs[trial.runs.index(first) :]
            if run.run_id not in of_runs and run.version == first.version and run.steps
        ]
        for control in controls or [None]:
            parts = [
                by_control.get(control) or next(iter(by_control.values())).without_control()
                for by_control in of_runs.values()
            ]
            yield replace(merge_summaries(parts), control_definition=control), untaken


def _pair(reference: Trial, candidate: Trial, agent: AgentConfig, choices: Collection[str]) -> Pair:
    difference = compare(reference.writes, candidate.writes, agent, choices)
    if candidate.has_failed:
        difference = replace(difference, kind="failed")
    has_steps = any(run.steps for run in reference.runs)  # An operator's list of actions has none.
    diverges = has_steps and difference.kind != "same"
    shadow = candidate.first.shadow
    return build_pair(
        reference.first.agent,
        reference.first.case,
        _side(reference),
        _side(candidate),
        difference,
        turn=reference.turns,
        parts_at_step=first_divergent_step(reference.path, candidate.path) if diverges else None,
        definition=shadow.definition if shadow else None,
        mirrored_run_id=shadow.run_id if shadow else None,
        one_is_a_list=any(
            side.first.by_human and not side.first.steps for side in (reference, candidate)
        ),
    )


def _side(trial: Trial) -> PairSide:
    first, hands_off = trial.first, bool(trial.decision.handoffs)
    return PairSide(
        first.run_id, first.version, len(trial.writes), hands_off, first.by_human, trial.path
    )


def _with_timing(
    shadows: Iterable[RunSummary], mirrored: Trial, agent: AgentConfig
) -> Iterator[Pair]:
    """Yield the run-mode pairs, marking those in which a write came a turn early or late."""
    recorded = [write for run in mirrored.runs for write in run.writes]
    for summary in (shadow.shadow for shadow in shadows):
        if summary and summary.pair:
            timings = (
                _timing(extra_write, recorded_write, agent)
                for extra_write in summary.extra
                for recorded_write in recorded
            )
            yield replace(summary.pair, timing=next(filter(None, timings), None))


def _timing(extra_write: Write, recorded_write: Write, agent: AgentConfig) -> Timing | None:
    if extra_write.turn is None or recorded_write.turn is None:
        return None
    timing = _TIMINGS.get(recorded_write.turn - extra_write.turn)
    return timing if timing and is_same_call(recorded_write.call, extra_write.call, agent) else None


def _shadow_trials(shadows: Iterable[RunSummary], mirrored: Trial) -> Iterator[Trial]:
    """Yield each candidate's shadows of one trial, once it has been given all of it."""
    by_candidate = defaultdict(list)
    for shadow in shadows:
        is_control = shadow.version == mirrored.first.version
        if shadow.shadow and shadow.shadow.is_whole and not is_control:
            by_candidate[shadow.version, shadow.shadow.definition].append(shadow)
    mirrorable = sum(bool(run.steps) for run in mirrored.runs)
    return (Trial(runs) for runs in by_candidate.values() if len(runs) == mirrorable)
