-- What the extra attempts took. For a tool that is the retry and its share of the model call that
-- asked for it; for a model, the failed call that another followed.
WITH tool_retries AS (
    SELECT
        task, 'tool' AS kind, tool, is_repeat,
        list_sum([calls.duration_s, share_of_step * model_s]) AS time_s,
        CASE WHEN share_of_step IS NULL THEN 0 ELSE share_of_step * cost_usd END AS cost_usd
    FROM loop_calls AS calls
    LEFT JOIN stored.steps USING (run_id, step)
    WHERE is_retry
),
model_retries AS (
    SELECT task, 'model', NULL, NULL, model_s, cost_usd
    FROM stored.steps AS taken
    JOIN loop_runs USING (run_id)
    WHERE error IS NOT NULL AND taken.step < loop_runs.steps
),
retries AS (
    FROM tool_retries UNION ALL FROM model_retries
)
SELECT
    agent, place, kind, tool,
    count(*) AS retries,
    count(*) FILTER (is_repeat) AS unchanged,
    count(time_s) AS timed,
    exact_sum(time_s) AS time_s,
    count(retries.cost_usd) AS priced,
    exact_sum(retries.cost_usd) AS cost_usd
FROM retries
JOIN loop_slices USING (task)
GROUP BY GROUPING SETS ((agent, place, kind), (agent, place, kind, tool))
HAVING grouping(tool) = 1 OR kind = 'tool'
