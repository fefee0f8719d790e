-- Returns the time and cost of retries in each slice. For a tool, that is the retry and its share
-- of the model call that asked for it. For a model, it is a failed call that another followed.
WITH retrying_steps AS MATERIALIZED (
    SELECT DISTINCT run_id, step FROM loop_calls WHERE took_a_step
),
call_counts AS MATERIALIZED (
    SELECT run_id, step, count(*) AS calls
    FROM stored.tool_calls
    SEMI JOIN retrying_steps USING (run_id, step)
    GROUP BY ALL
),
-- Arguments are slow to read, and a step with one call needs none.
distinct_call_counts AS (
    SELECT run_id, step, count(DISTINCT digest((tool, json_normalize(arguments)))) AS calls
    FROM stored.tool_calls
    SEMI JOIN (FROM call_counts WHERE calls > 1) AS several USING (run_id, step)
    WHERE executed IS NOT false
    GROUP BY ALL
),
shares AS MATERIALIZED (
    SELECT
        run_id, step,
        model_s / coalesce(calls, 1) AS model_s,
        cost_usd / coalesce(calls, 1) AS cost_usd
    FROM stored.steps
    SEMI JOIN retrying_steps USING (run_id, step)
    LEFT JOIN distinct_call_counts USING (run_id, step)
),
tool_retries AS (
    SELECT
        task, 'tool' AS kind, tool, is_repeat,
        list_sum([duration_s, if(took_a_step, model_s, NULL)]) AS time_s,
        if(took_a_step, cost_usd, 0) AS cost_usd
    FROM loop_calls
    LEFT JOIN shares USING (run_id, step)
    WHERE is_retry
),
model_retries AS (
    SELECT task, 'model', NULL, NULL, model_s, cost_usd
    FROM stored.steps AS step_rows
    JOIN loop_runs USING (run_id)
    WHERE error IS NOT NULL AND step_rows.step < loop_runs.steps
),
retries AS (
    FROM tool_retries UNION ALL FROM model_retries
)
SELECT
    agent, slice_rank, kind, tool,
    count(*) AS retries,
    count(*) FILTER (is_repeat) AS unchanged,
    count(time_s) AS timed,
    exact_sum(time_s) AS time_s,
    count(retries.cost_usd) AS priced,
    exact_sum(retries.cost_usd) AS cost_usd
FROM retries
JOIN loop_slices USING (task)
GROUP BY GROUPING SETS ((agent, slice_rank, kind), (agent, slice_rank, kind, tool))
HAVING grouping(tool) = 1 OR kind = 'tool'
