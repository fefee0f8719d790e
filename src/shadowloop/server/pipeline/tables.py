"""The columns of the derived tables. The views in `analytics` show most of them to users."""

import pyarrow as pa

_TEXT, _INT, _REAL, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TIME = pa.timestamp("us", tz="UTC")
_TEXTS = pa.list_(_TEXT)


def _table(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({"revision": _INT, **columns})


def _rows(**columns: pa.DataType) -> pa.DataType:
    """Return the type of a column that holds a small table in each row."""
    return pa.list_(pa.struct(columns))


# fmt: off
SCHEMAS = {
    "runs": _table(
        run_id=_TEXT, trace_id=_TEXT, parent_run_id=_TEXT, agent=_TEXT, version=_TEXT,
        source=_TEXT, mode=_TEXT, case_id=_TEXT, trial=_INT, conversation_id=_TEXT,
        started_at=_TIME, duration_s=_REAL, complete=_BOOL, status=_TEXT, success=_BOOL,
        steps=_INT, tool_calls=_INT, input_tokens=_INT, output_tokens=_INT,
        peak_context_tokens=_INT, cost_usd=_REAL, ended_at=_TIME, received_at=_TIME, labels=_TEXT,
        mirrored_run_id=_TEXT, definition=_TEXT, input_length=_INT, root_run_id=_TEXT,
        conversation_key=_TEXT, active_at=_TIME, sender=_TEXT, marks=_TEXTS, reply_length=_INT,
    ),
    "steps": _table(
        run_id=_TEXT, step=_INT, turn=_INT, model=_TEXT, duration_s=_REAL, context_tokens=_INT,
        output_tokens=_INT, tokens_estimated=_BOOL, finish_reason=_TEXT, model_s=_REAL,
        first_chunk_s=_REAL, cached_tokens=_INT, reasoning_tokens=_INT, cost_usd=_REAL, error=_TEXT,
        node=_TEXT, window_tokens=_INT,
    ),
    "tool_calls": _table(
        run_id=_TEXT, step=_INT, tool=_TEXT, arguments=_TEXT, result=_TEXT, failed=_BOOL,
        effect=_TEXT, duration_s=_REAL, position=_INT, executed=_BOOL, result_tokens=_INT,
        answer=_TEXT, fault=_TEXT,
    ),
    "findings": _table(
        run_id=_TEXT, step=_INT, rule=_TEXT, detail=_TEXT, is_warning=_BOOL, is_assertion=_BOOL,
        evidence=_TEXT, judge_model=_TEXT,
    ),
    # One version's attempt at a case is a trial: a conversation, or the part of one that is about
    # that case. `trials.py` assigns the runs, and `conversations` has a summary row for each trial.
    "trial_runs": _table(trial_id=_TEXT, run_id=_TEXT, position=_INT, context_key=_TEXT),
    "conversations": _table(
        trial_id=_TEXT, conversation_key=_TEXT, agent=_TEXT, version=_TEXT, source=_TEXT,
        case_id=_TEXT, trial=_INT, began_at=_TIME, active_at=_TIME, has_times=_BOOL,
        can_continue=_BOOL, complete=_BOOL, status=_TEXT, success=_BOOL, runs=_INT, steps=_INT,
        tool_calls=_INT, cost_usd=_REAL, labels=_TEXT, write_tools=_TEXTS,
        unmatched_columns=_TEXTS,
    ),
    "comparisons": _table(
        agent=_TEXT, reference=_TEXT, candidate=_TEXT, mode=_TEXT, case_id=_TEXT,
        reference_run_id=_TEXT, candidate_run_id=_TEXT, step=_INT, kind=_TEXT, diverged=_BOOL,
        turn=_INT, tools=_TEXTS, differing_tools=_TEXTS, missed=_TEXT, extra=_TEXT,
        differing_writes=_INT, same_path=_BOOL, reference_handoff=_BOOL, candidate_handoff=_BOOL,
        definition=_TEXT, reference_writes=_INT, candidate_writes=_INT, missed_writes=_INT,
        extra_writes=_INT, parts_at_step=_INT, timing=_TEXT,
        reply_differs=_BOOL, judge_model=_TEXT, judge_reason=_TEXT,
        changes=_TEXT, mirrored_run_id=_TEXT, operators_side=_TEXT, one_is_a_list=_BOOL,
        unknown_arguments=_TEXTS, limits=_TEXTS, can_be_reviewed=_BOOL, digest=_TEXT,
    ),
    # A candidate beside the reference in one trial. `pair_summaries.py` describes the columns.
    "pair_summaries": _table(
        agent=_TEXT, case_id=_TEXT, trial_id=_TEXT, began_ns=_INT, active_ns=_INT, has_times=_BOOL,
        can_continue=_BOOL, labels=_TEXT, untaken_runs=_rows(labels=_TEXT, steps=_INT),
        reference=_TEXT, candidate=_TEXT, mode=_TEXT, definition=_TEXT, control_definition=_TEXT,
        candidate_run_ids=_TEXTS, further_run_ids=_TEXTS, control_run_ids=_TEXTS,
        runs=_REAL, due_steps=_INT, judged_steps=_INT, pending_steps=_INT, deferred_steps=_INT,
        left_out=_TEXTS,
        hides_a_write=_BOOL, first_shadow_ns=_INT, last_shadow_ns=_INT, is_live=_BOOL,
        awaits_control=_BOOL, has_control=_BOOL, control_problem=_TEXT, asked_questions=_INT,
        unasked_questions=_INT, decisions=_INT, replies=_INT, wrote=_REAL, tools=_TEXTS,
        has_other_aside=_BOOL,
        scores=_rows(
            limit=_TEXT, tool=_TEXT, argument=_TEXT, detail=_TEXT,
            candidate_low=_REAL, candidate_high=_REAL, control_low=_REAL, control_high=_REAL,
            candidate_low_total=_REAL, candidate_high_total=_REAL, control_low_total=_REAL,
            control_high_total=_REAL, is_open=_BOOL, differs=_BOOL, control_differs=_BOOL,
        ),
        can_be_reviewed=_BOOL, review=_TEXT, reviewed_ns=_INT, is_blind=_BOOL, judged_loss=_INT,
        control_can_be_reviewed=_BOOL, control_review=_TEXT,
        success=_REAL, reference_success=_REAL, failed=_REAL, reference_failed=_REAL,
        tripped=_REAL, reference_tripped=_REAL, broke_assertion=_REAL,
        control_broke_assertion=_REAL, reference_assertions=_TEXTS, assertions=_TEXTS,
        findings=_TEXTS, blocked_runs=_INT, cost_usd=_REAL, reference_cost_usd=_REAL,
        model_s=_REAL, reference_model_s=_REAL, timed_steps=_REAL,
        sample_key=_TEXT, awaited_verdicts=_TEXTS, has_verdicts=_BOOL, has_failed_verdict=_BOOL,
        judged_rules=_TEXTS, baseline_judged_rules=_TEXTS,
    ),
    "shadow_steps": _table(
        agent=_TEXT, candidate=_TEXT, definition=_TEXT, run_id=_TEXT, step=_INT, result=_TEXT,
        reason=_TEXT, reply=_TEXT, started_at=_TIME, masked=_BOOL, mode=_TEXT, left_out=_TEXTS,
    ),
    # `run_id`, `conversation_id` and `case_id` are what it named, and `run_ids` what that matched.
    "feedback": _table(
        agent=_TEXT, run_id=_TEXT, conversation_id=_TEXT, case_id=_TEXT, success=_BOOL,
        comment=_TEXT, given_at=_TIME, run_ids=_TEXTS, is_replaced=_BOOL, trace_id=_TEXT,
    ),
    "reviews": _table(
        reference_run_id=_TEXT, candidate_run_id=_TEXT, step=_INT, difference=_TEXT, verdict=_TEXT,
        note=_TEXT, is_blind=_BOOL, reviewed_at=_TIME, reviewer=_TEXT,
    ),
    # Every attempt, also those that a later one replaced: each was paid for.
    # `model` is one that may have been counted at the assumed price.
    "charges": _table(
        agent=_TEXT, candidate=_TEXT, worker=_TEXT, day=_INT, charged_usd=_REAL, model=_TEXT,
    ),
    "judge_charges": _table(
        agent=_TEXT, subject=_TEXT, worker=_TEXT, day=_INT, charged_usd=_REAL, model=_TEXT,
    ),
    # The judge's pending work. `result` is that of an attempt which gave no verdict.
    "judge_questions": _table(
        question_id=_TEXT, kind=_TEXT, agent=_TEXT, candidate=_TEXT, definition=_TEXT, run_id=_TEXT,
        reference_run_id=_TEXT, step=_INT, subject=_TEXT, reference_text=_TEXT,
        candidate_text=_TEXT, result=_TEXT,
    ),
    "judged_runs": _table(
        run_id=_TEXT, result=_TEXT, reason=_TEXT, judge_model=_TEXT, is_abridged=_BOOL,
        judged_at=_TIME,
    ),
    "replays": _table(replay_id=_TEXT, agent=_TEXT, suite=_TEXT, seed=_INT, started_at=_TIME),
    # What each replay planned, whether or not it has been played.
    "replay_members": _table(replay_id=_TEXT, run_id=_TEXT, candidate=_TEXT, condition=_TEXT),
    "replay_trials": _table(
        run_id=_TEXT, agent=_TEXT, candidate=_TEXT, definition=_TEXT, case_id=_TEXT, split=_TEXT,
        kind=_TEXT, condition=_TEXT, level=_REAL, trial=_INT, finished=_BOOL, passed=_BOOL,
        completed=_BOOL, failures=_TEXT, faults=_INT, outcome=_TEXT, improvised_reads=_INT,
        turns=_INT, duration_s=_REAL, cost_usd=_REAL, charged_usd=_REAL, is_estimate=_BOOL,
        criteria=_TEXT,
    ),
    "replay_turns": _table(
        run_id=_TEXT, turn=_INT, steps_before=_INT, first_step=_INT, is_probe=_BOOL, correct=_BOOL,
        duration_s=_REAL, error=_TEXT, faults=_INT, outcome=_TEXT,
    ),
    # The Responses API's calls, by which the history that it kept is found.
    "responses": _table(response_id=_TEXT, previous_id=_TEXT, conversation=_TEXT, trace_id=_TEXT),
    "starts": _table(started_at=_TIME, candidates=_TEXTS, occasion=_TEXT),
    "sources": _table(service=_TEXT, scope=_TEXT, dialect=_TEXT, spans=_INT),
    "rejections": _table(reason=_TEXT, spans=_INT, kind=_TEXT),
    "agents": _table(
        agent=_TEXT, reference=_TEXT, live_versions=_TEXTS, previous_reference=_TEXT,
        retired_versions=_TEXTS,
    ),
    # What erasure and retention go by: a row for each trace, as `subjects.py` describes it.
    "traces": _table(
        trace_id=_TEXT, names=_TEXTS, users=_TEXTS, conversations=_TEXTS, dependents=_TEXTS,
        began_ns=_INT, received_at=_TIME, is_lasting=_BOOL, erased_as=_TEXT,
    ),
    # The assembler's own: a row for each run, for each trace without one, and for each
    # case. `places` are the commits that hold the trace's facts. A `mark` is a call's fingerprint,
    # and has a row of its own.
    "index": _table(
        trace_id=_TEXT, places=_TEXT, signature=_TEXT, agent=_TEXT, conversation_key=_TEXT,
        conversation_id=_TEXT, case_key=_TEXT, summary=_TEXT, mark=_TEXT, run_key=_TEXT,
        # Of a trace of feedback: its `FeedbackTarget`.
        feedback_level=_TEXT, feedback_key=_TEXT,
        # Of a case: see `references.case_columns`.
        compared_agent=_TEXT, order_ns=_INT, received_ns=_INT, version=_TEXT, is_repeated=_BOOL,
    ),
}
# fmt: on
