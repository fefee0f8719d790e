-- Returns the latency percentiles of each version's runs, steps and tools.
WITH durations AS (
    SELECT cohort, 1 AS level, NULL::TEXT AS tool, duration_s FROM scope
    UNION ALL
    SELECT cohort, 2, NULL, steps.duration_s FROM steps JOIN scope USING (run_id)
    UNION ALL
    SELECT cohort, 3, tool, tool_calls.duration_s FROM tool_calls JOIN scope USING (run_id)
),
percentiles AS (
    SELECT
        cohort, level, tool,
        count(*) AS count,
        quantile_cont(duration_s, [0.5, 0.95, 0.99]) AS quantiles,
        max(duration_s) AS max_s
    FROM durations
    WHERE duration_s IS NOT NULL
    GROUP BY ALL
)
SELECT
    agent, ['run', 'step', 'tool'][level] AS measure, tool, version, source, mode, count,
    quantiles[1] AS p50_s, quantiles[2] AS p95_s, quantiles[3] AS p99_s, max_s
FROM percentiles
JOIN cohorts USING (cohort)
ORDER BY agent, level, tool, source, version, mode
