"""Turning records into rows of the derived tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson
import pyarrow as pa

from shadowloop.records.limits import Limits
from shadowloop.records.messages import estimate_text_tokens
from shadowloop.records.runs import Finding, Run, Step, ToolCall, seconds_between
from shadowloop.rules.breakers.replies import window_of
from shadowloop.rules.comparison.calls import Call
from shadowloop.server.facts.outcomes import (
    Activation,
    ChargeFact,
    JudgeVerdict,
    Outcome,
    Rejection,
    utc_day,
)
from shadowloop.server.facts.reviews import Review
from shadowloop.server.normalize.steps import run_cost, run_tokens
from shadowloop.server.pipeline.pairs import Pair, calls_json, changes_json, valid_json
from shadowloop.server.pipeline.run_marks import run_marks
from shadowloop.server.pipeline.shadows import ByStep
from shadowloop.server.pipeline.tables import SCHEMAS


class Rows:
    """Collects one segment's rows. Each gets the `revision` that is set when it is added."""

    def __init__(self) -> None:
        self.tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.revision = 0

    def add(self, table: str, **columns: object) -> None:
        columns["revision"] = self.revision
        self.tables[table].append(columns)

    def as_arrow(self) -> dict[str, pa.Table]:
        return {
            name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in self.tables.items()
        }

    def add_run(self, run: Run, limits: Limits) -> None:
        """Add the rows of a run, and of its steps, tool calls and findings."""
        metered = [step for step in run.steps if step.usage]
        input_tokens, output_tokens = run_tokens(run)
        marks, reply_length = run_marks(run)
        contexts = [step.context_tokens for step in metered if not step.tokens_estimated]
        self.add(
            "runs",
            run_id=run.run_id,
            trace_id=run.trace_id,
            parent_run_id=run.parent_run_id,
            root_run_id=run.root_run_id or run.run_id,
            conversation_key=run.conversation_key,
            agent=run.agent,
            version=run.version,
            source=run.source,
            mode=run.mode,
            case_id=run.case_id,
            trial=run.trial,
            conversation_id=run.conversation_id,
            started_at=_microseconds(run.started_ns),
            duration_s=seconds_between(run.started_ns, run.ended_ns),
            complete=run.complete,
            status=run.status,
            success=run.success,
            steps=len(run.steps),
            tool_calls=len(run.calls),
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            peak_context_tokens=max((size for size in contexts if size is not None), default=None),
            cost_usd=run_cost(run),
            ended_at=_microseconds(run.ended_ns),
            received_at=_microseconds(run.received_ns),
            active_at=_microseconds(run.active_ns),
            sender=run.arrival.sender if run.arrival else None,
            labels=orjson.dumps(run.labels).decode(),
            mirrored_run_id=run.mirror.run_id if run.mirror else None,
            definition=run.mirror.definition if run.mirror else None,
            input_length=run.input_length,
            marks=marks,
            reply_length=reply_length,
        )
        for step in run.steps:
            self._add_step(run, step, window_of(step, limits))
        for position, call in enumerate(run.calls, start=1):
            self._add_call(run, position, call)
        self.add_findings(run, run.findings)

    def add_findings(self, run: Run, findings: Iterable[Finding]) -> None:
        for found in findings:
            self.add(
                "findings",
                run_id=run.run_id,
                step=found.step,
                rule=found.rule,
                detail=found.detail,
                is_warning=found.is_warning,
                is_assertion=found.is_assertion,
                evidence=found.evidence,
                judge_model=found.judge_model,
            )

    def add_coverage(self, run: Run, outcomes: ByStep) -> None:
        """Add a candidate's outcome for each step. A turn's reply goes with its last step."""
        for step in run.steps:
            if outcome := outcomes.get(step.step_id):
                self.add(
                    "shadow_steps",
                    agent=run.agent,
                    candidate=outcome.candidate,
                    definition=outcome.definition,
                    mode=outcome.mode,
                    step=step.number,
                    run_id=run.run_id,
                    result=outcome.result,
                    reason=outcome.reason,
                    reply=outcome.text or None if step.step_id == outcome.step_ids[-1] else None,
                    masked=outcome.masked,
                    left_out=outcome.left_out,
                    started_at=_microseconds(outcome.started_ns),
                )

    def add_pair(self, pair: Pair) -> None:
        """Add a row of `comparisons`."""
        columns = {name: getattr(pair, name) for name in Pair.__slots__}
        difference = columns.pop("difference")
        missed, extra = _with_valid_json(difference.missed), _with_valid_json(difference.extra)
        self.add(
            "comparisons",
            **columns,
            kind=difference.kind,
            diverged=difference.kind != "same",
            tools=difference.tools,
            differing_tools=difference.differing_tools,
            missed=calls_json(missed),
            extra=calls_json(extra),
            changes=changes_json(missed, extra),
            unknown_arguments=sorted(
                {
                    f"{argument.tool}.{argument.argument}"
                    for argument in difference.arguments
                    if not argument.differs
                }
            ),
            digest=pair.digest,
            differing_writes=pair.missed_writes + pair.extra_writes,
        )

    def add_charges(self, run: Run, outcomes: Iterable[Outcome]) -> None:
        """Add what the outcomes cost, summed by payer, worker and day."""
        totals: dict[tuple[str, str, int, str | None], float] = defaultdict(float)
        for outcome in outcomes:
            payer = outcome.payer or outcome.candidate
            model = outcome.model if outcome.is_estimate else None
            totals[payer, outcome.worker, utc_day(outcome.started_ns), model] += outcome.charged_usd
        for (candidate, worker, day, model), total in totals.items():
            self.add(
                "charges",
                agent=run.agent,
                candidate=candidate,
                worker=worker,
                day=day,
                charged_usd=total,
                model=model,
            )

    def add_judge_charges(self, run: Run, subject: str, verdicts: Iterable[JudgeVerdict]) -> None:
        """Add what a judge's verdicts on this run cost."""
        for verdict in verdicts:
            if verdict.run_id == run.run_id and verdict.charged_usd:
                self.add(
                    "charges" if verdict.payer else "judge_charges",
                    agent=run.agent,
                    candidate=verdict.payer,
                    subject=subject,
                    worker=verdict.worker,
                    day=utc_day(verdict.started_ns),
                    charged_usd=verdict.charged_usd,
                    model=verdict.model if verdict.is_estimate else None,
                )

    def add_reviews(self, reviews: Iterable[Review]) -> None:
        for review in reviews:
            columns = review.model_dump(exclude={"reviewed_ns"})
            self.add("reviews", **columns, reviewed_at=_microseconds(review.reviewed_ns))

    def add_notice(self, notice: Activation | Rejection | ChargeFact) -> None:
        """Add the row of a fact that belongs to no run."""
        if isinstance(notice, Rejection):
            self.add("rejections", reason=notice.reason, spans=notice.spans, kind=notice.kind)
        elif isinstance(notice, ChargeFact):
            columns = notice.model_dump(exclude={"removal"}, exclude_none=True)
            self.add("judge_charges" if notice.subject else "charges", **columns)
        else:
            self.add(
                "starts",
                started_at=_microseconds(notice.started_ns),
                candidates=notice.candidates,
                occasion=notice.occasion,
            )

    def _add_step(self, run: Run, step: Step, window_tokens: int | None) -> None:
        self.add(
            "steps",
            run_id=run.run_id,
            step=step.number,
            turn=step.turn,
            model=step.model,
            duration_s=step.duration_s,
            context_tokens=step.context_tokens,
            output_tokens=step.usage.output_tokens if step.usage else None,
            tokens_estimated=step.tokens_estimated,
            finish_reason=step.finish_reason,
            model_s=step.model_s,
            first_chunk_s=step.first_chunk_s,
            cached_tokens=step.usage.cache_read_tokens if step.usage else None,
            reasoning_tokens=step.usage.reasoning_tokens if step.usage else None,
            cost_usd=step.cost_usd,
            error=step.error,
            node=step.node,
            window_tokens=window_tokens,
        )
        if link := step.link:
            self.add(
                "responses",
                response_id=link.response_id,
                previous_id=link.previous_id,
                conversation=link.conversation,
                trace_id=run.trace_id,
            )

    def _add_call(self, run: Run, position: int, call: ToolCall) -> None:
        self.add(
            "tool_calls",
            run_id=run.run_id,
            step=call.step,
            tool=call.tool,
            arguments=None if call.arguments is None else valid_json(call.arguments),
            result=call.result,
            failed=call.failed,
            effect=call.effect,
            duration_s=call.duration_s,
            position=position,
            executed=call.executed,
            answer=call.answer,
            fault=call.fault,
            result_tokens=None if call.result is None else estimate_text_tokens(call.result),
        )


def joined(parts: Iterable[Mapping[str, pa.Table]]) -> dict[str, pa.Table]:
    """Concatenate the tables that have the same name."""
    by_name = defaultdict(list)
    for part in parts:
        for name, table in part.items():
            by_name[name].append(table)
    return {name: pa.concat_tables(tables) for name, tables in by_name.items()}


def _microseconds(time_ns: int | None) -> int | None:
    return None if time_ns is None else time_ns // 1000


def _with_valid_json(calls: Sequence[Call]) -> list[Call]:
    return [Call(call.tool, valid_json(call.arguments)) for call in calls]
