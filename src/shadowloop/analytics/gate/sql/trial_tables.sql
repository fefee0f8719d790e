-- Trials in the shape that shadows have, with a case in place of a conversation.
CREATE TEMP VIEW trial_sides AS
SELECT trial_comparisons.*, ours, theirs
FROM trial_comparisons
JOIN trial_totals AS ours ON ours.trial_id = candidate_run_id
JOIN trial_totals AS theirs ON theirs.trial_id = reference_run_id;

CREATE TEMP VIEW candidate_runs AS
SELECT run_id, trial_id AS paired_run_id, trial_id AS dated_run_id
FROM trial_members
SEMI JOIN (FROM trial_comparisons WHERE NOT is_control) AS own ON own.candidate_run_id = trial_id;

CREATE TEMP TABLE paired AS
SELECT
    case_id AS unit,
    is_control,
    reference_run_id, candidate_run_id, step, kind, difference,
    candidate_run_id AS attempt,
    coalesce(ours.success AND NOT theirs.success, false) AS won,
    kind = 'failed' AS failed,
    mode, same_path, reply_differs, reference_handoff, candidate_handoff,
    ours.calls AS candidate_calls,
    theirs.calls AS reference_calls,
    true AS lacks_verdict,
    false AS one_replied,
    reference_writes + candidate_writes > 0 AS wrote,
    missed_writes > 0 AS missed_write,
    extra_writes > 0 AS extra_write,
    wrote AS called,
    missed_write AS missed_call,
    extra_write AS extra_call
FROM trial_sides;

CREATE TEMP TABLE units AS
WITH timing AS (
    SELECT
        case_id AS unit,
        max(greatest(ours.active_s, theirs.active_s)) AS active_s,
        bool_or(ours.can_continue OR theirs.can_continue) AS can_continue,
        NOT bool_or(is_control) AS control_falls_short
    FROM trial_sides
    GROUP BY case_id
),
means AS (
    SELECT
        case_id AS unit,
        min(greatest(ours.began_s, theirs.began_s)) AS began_s,
        avg(ours.runs) AS runs,
        avg(theirs.failed::INTEGER) AS reference_failed,
        avg(ours.tripped::INTEGER) AS tripped,
        avg(theirs.tripped::INTEGER) AS reference_tripped,
        avg(ours.broke_assertion::INTEGER) AS broke_assertion,
        avg(theirs.broke_assertion::INTEGER) AS baseline_broke_assertion,
        avg(ours.success::INTEGER) AS success,
        avg(theirs.success::INTEGER) AS reference_success,
        exact_avg(ours.cost_usd) AS cost_usd,
        exact_avg(theirs.cost_usd) AS reference_cost_usd,
        exact_avg(ours.model_s) AS model_s,
        exact_avg(theirs.model_s) AS reference_model_s,
        avg(ours.timed_steps) AS timed_steps
    FROM trial_sides
    WHERE NOT is_control
    GROUP BY case_id
)
SELECT
    *,
    began_s AS waited_from_s,
    NULL::DOUBLE AS last_shadow_s,
    false AS lacks_shadows,
    0 AS due_steps,
    0 AS judged_steps,
    false AS hides_a_write
FROM means
JOIN timing USING (unit);
