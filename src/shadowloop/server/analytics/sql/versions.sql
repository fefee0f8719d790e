-- Returns the totals of each version in the report: success, errors, steps, tokens and cost.
WITH failed_calls AS (
    SELECT run_id, count(*) AS failed_calls FROM tool_calls WHERE failed GROUP BY run_id
),
tripped AS (
    SELECT DISTINCT run_id, true AS tripped
    FROM scoped_findings
    WHERE NOT (is_warning OR is_assertion OR is_side_effect)
)
SELECT
    agent, version, source, mode,
    count(*) AS runs,
    count(success) AS labelled_runs,
    avg(success::INTEGER) AS success_rate,
    count(*) FILTER (status = 'error') AS errors,
    sum(steps)::BIGINT AS steps,
    avg(steps) AS steps_per_run,
    sum(tool_calls)::BIGINT AS tool_calls,
    -- A step-mode shadow only chooses its calls, so it can neither loop nor have one fail.
    CASE WHEN mode IS DISTINCT FROM 'step' THEN count(tripped) END AS tripped_runs,
    CASE WHEN mode IS DISTINCT FROM 'step' THEN coalesce(sum(failed_calls), 0)::BIGINT END
        AS failed_tool_calls,
    count(input_tokens + output_tokens) AS runs_with_usage,
    sum(input_tokens)::BIGINT AS input_tokens,
    sum(output_tokens)::BIGINT AS output_tokens,
    count(cost_usd) AS priced_runs,
    exact_sum(cost_usd) AS cost_usd,
    exact_avg(cost_usd) AS cost_per_run_usd
FROM scope
LEFT JOIN failed_calls USING (run_id)
LEFT JOIN tripped USING (run_id)
GROUP BY agent, version, source, mode
ORDER BY agent, source, version, mode
