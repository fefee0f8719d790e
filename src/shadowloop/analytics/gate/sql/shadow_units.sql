-- A row for each conversation that the candidate has begun or is owed.
CREATE TEMP TABLE units AS
WITH tripped AS (
    SELECT DISTINCT run_id FROM findings WHERE list_contains($trip_rules, rule)
),
hidden AS (
    SELECT DISTINCT run_id
    FROM tool_calls
    SEMI JOIN (
        FROM recorded WHERE steps > coalesce(judged_steps + left_out_steps, 0)
    ) AS with_gaps USING (run_id)
    ANTI JOIN (FROM taken_steps WHERE is_judged OR is_left_out) AS seen
        ON seen.run_id = tool_calls.run_id AND seen.step = coalesce(tool_calls.step, 1)
    WHERE effect = 'write' AND failed IS NOT true
),
in_partly_judged AS (
    SELECT run_id, step
    FROM taken_steps
    SEMI JOIN (FROM recorded WHERE judged_steps < steps) AS partly USING (run_id)
    WHERE is_judged
),
-- Cost and time are of the same steps on both sides, and only where every one of them is known.
theirs AS (
    SELECT
        run_id,
        count(*) AS steps,
        CASE WHEN count(cost_usd) = count(*) THEN exact_sum(cost_usd) END AS cost_usd,
        CASE WHEN count(model_s) = count(*) THEN exact_sum(model_s) END AS model_s
    FROM steps
    JOIN (FROM recorded WHERE judged_steps > 0) AS run USING (run_id)
    WHERE judged_steps = run.steps OR (run_id, step) IN (FROM in_partly_judged)
    GROUP BY run_id
),
ours AS (
    SELECT
        mirrored_run_id AS run_id,
        CASE WHEN count(cost_usd) = count(*) THEN exact_sum(cost_usd) END AS cost_usd,
        CASE WHEN count(model_s) = count(*) THEN exact_sum(model_s) END AS model_s
    FROM steps
    JOIN candidate_runs USING (run_id)
    WHERE status = 'ok'
    GROUP BY mirrored_run_id
),
-- A step-mode shadow only chooses calls, so it cannot loop, and is not asked where the
-- reference's own call failed.
played AS (
    SELECT mirrored_run_id AS run_id, run_id IN (FROM tripped) AS tripped
    FROM candidate_runs
    WHERE mode = 'run'
),
by_run AS (
    SELECT
        recorded.*,
        is_taken OR recorded.run_id IN (FROM owed) AS is_due,
        recorded.run_id IN (FROM hidden) AS hides_a_write,
        played.tripped, broke_assertion, baseline_broke_assertion,
        played.run_id IS NOT NULL AND recorded.run_id IN (FROM tripped) AS reference_tripped,
        played.run_id IS NOT NULL AND status IN ('error', 'tripped') AS reference_failed,
        ours.cost_usd + theirs.cost_usd IS NOT NULL AS is_priced,
        ours.model_s + theirs.model_s IS NOT NULL AS is_timed,
        ours.cost_usd, theirs.cost_usd AS reference_cost_usd,
        ours.model_s, theirs.model_s AS reference_model_s
    FROM recorded
    LEFT JOIN ours USING (run_id)
    LEFT JOIN theirs USING (run_id)
    LEFT JOIN played USING (run_id)
    LEFT JOIN asserted USING (run_id)
)
SELECT
    unit,
    min(began_s) AS began_s,
    -- Shadowing stored runs starts the wait afresh, or none of them would be waited for.
    greatest(min(began_s), min(first_shadow_s)) AS waited_from_s,
    max(active_s) AS active_s,
    max(last_shadow_s) FILTER (NOT is_transcript) AS last_shadow_s,
    bool_or(can_continue) AS can_continue,
    bool_or(
        is_due AND (
            steps > coalesce(taken_steps, 0) OR ($awaits_control AND coalesce(lacks_control, false))
        )
    ) AS lacks_shadows,
    count(*) FILTER (is_due) AS runs,
    sum(steps - coalesce(left_out_steps, 0)) FILTER (is_due)::BIGINT AS due_steps,
    coalesce(sum(judged_steps) FILTER (is_due), 0)::BIGINT AS judged_steps,
    bool_or(is_due AND hides_a_write) AS hides_a_write,
    coalesce(bool_or(control_falls_short), false) AS control_falls_short,
    coalesce(bool_or(reference_failed), false)::DOUBLE AS reference_failed,
    bool_or(tripped)::DOUBLE AS tripped,
    bool_or(reference_tripped)::DOUBLE AS reference_tripped,
    bool_or(broke_assertion)::DOUBLE AS broke_assertion,
    bool_or(baseline_broke_assertion)::DOUBLE AS baseline_broke_assertion,
    NULL::DOUBLE AS success,
    NULL::DOUBLE AS reference_success,
    exact_sum(if(is_priced, cost_usd, NULL)) AS cost_usd,
    exact_sum(if(is_priced, reference_cost_usd, NULL)) AS reference_cost_usd,
    exact_sum(if(is_timed, model_s, NULL)) AS model_s,
    exact_sum(if(is_timed, reference_model_s, NULL)) AS reference_model_s,
    sum(judged_steps) FILTER (is_timed)::BIGINT AS timed_steps
FROM by_run
GROUP BY unit
HAVING bool_or(is_due)
