"""What a judge's verdict on a run adds to the tables, and which runs still want one."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from shadowloop.assembly.rows import Rows
from shadowloop.records.ids import derive_id
from shadowloop.records.judged_rules import JudgedRules
from shadowloop.records.outcomes import NO_PROMPT, Breach, RunVerdict
from shadowloop.records.runs import Finding, Run
from shadowloop.rules.assertions.check import broken


def verdict_key(recorded: Run) -> str:
    """It changes when more of the run arrives, and with no setting and no other run."""
    steps = (
        f"{step.step_id} {step.decision.text if step.decision else ''}" for step in recorded.steps
    )
    calls = (f"{call.step} {call.tool} {call.result is None}" for call in recorded.calls)
    return derive_id(recorded.run_id, *steps, *calls)


def standing_verdict(
    recorded: Run, verdicts: Iterable[RunVerdict], rules: JudgedRules
) -> RunVerdict | None:
    wanted = verdict_key(recorded), rules.definition
    counting = (each for each in verdicts if (each.key, each.definition) == wanted)
    return min(counting, key=lambda each: each.precedence, default=None)


def add_judged_run(
    rows: Rows, recorded: Run, verdicts: Collection[RunVerdict], rules: JudgedRules | None
) -> None:
    """A row with no `result` is pending work, if the run is in the sample."""
    rows.add_judge_charges(recorded, "runs", verdicts)
    if rules is None or recorded.source != "live" or not recorded.complete or not recorded.steps:
        return
    columns: dict[str, object] = {}
    if verdict := standing_verdict(recorded, verdicts, rules):
        findings = (_finding(breach, verdict, rules) for breach in verdict.breaches)
        rows.add_findings(recorded, findings)
        columns = {
            "result": verdict.result,
            "reason": verdict.reason or None,
            "judge_model": verdict.model,
            "is_abridged": verdict.is_abridged,
            "judged_at": verdict.started_ns // 1000,
        }
    elif not any(step.decision and step.decision.parts for step in recorded.steps):
        columns = {"result": "skipped", "reason": NO_PROMPT}
    rows.add("judged_runs", run_id=recorded.run_id, **columns)


def _finding(breach: Breach, verdict: RunVerdict, rules: JudgedRules) -> Finding:
    evidence = {
        "rule_text": rules.in_force[breach.rule],
        "quote": breach.quote,
        "conflicts_with": breach.conflicts_with,
    }
    found = broken(breach.step, breach.rule, breach.reason, **evidence)
    return replace(found, judge_model=verdict.model)
