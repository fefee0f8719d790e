-- A row for each compared trial. Its outcome is the last that any of its runs was given.
CREATE TEMP TABLE trial_totals AS
WITH tripped AS (
    SELECT DISTINCT run_id FROM findings WHERE list_contains($trip_rules, rule)
),
timed AS (
    SELECT run_id, count(model_s) AS timed_steps, exact_sum(model_s) AS model_s
    FROM steps
    SEMI JOIN trial_members USING (run_id)
    GROUP BY run_id
)
SELECT
    trial_id,
    count(*) AS runs,
    min(began_s) AS began_s,
    max(active_s) AS active_s,
    bool_or(can_continue) AS can_continue,
    arg_max(success, (began_s, run_id)) FILTER (success IS NOT NULL) AS success,
    coalesce(arg_max(status, (began_s, run_id)) IN ('error', 'tripped'), false) AS failed,
    bool_or(run_id IN (FROM tripped)) AS tripped,
    bool_or(run_id IN (SELECT run_id FROM broken_assertions)) AS broke_assertion,
    sum(tool_calls)::BIGINT AS calls,
    CASE WHEN bool_and(cost_usd IS NOT NULL OR steps = 0) THEN exact_sum(cost_usd) END AS cost_usd,
    exact_sum(model_s) AS model_s,
    sum(timed_steps)::BIGINT AS timed_steps
FROM trial_members
LEFT JOIN timed USING (run_id)
GROUP BY trial_id
