WITH durations AS (
    SELECT agent, version, source, mode, 1 AS level, 'run' AS measure, NULL::TEXT AS tool, duration_s
    FROM scope
    UNION ALL
    SELECT agent, version, source, mode, 2, 'step', NULL, steps.duration_s
    FROM scope JOIN steps USING (run_id)
    UNION ALL
    SELECT agent, version, source, mode, 3, 'tool', tool, tool_calls.duration_s
    FROM scope JOIN tool_calls USING (run_id)
),
tails AS (
    SELECT
        agent, version, source, mode, level, measure, tool,
        count(*) AS count,
        quantile_cont(duration_s, [0.5, 0.95, 0.99]) AS quantiles,
        max(duration_s) AS max_s
    FROM durations
    WHERE duration_s IS NOT NULL
    GROUP BY ALL
)
SELECT
    agent, measure, tool, version, source, mode, count,
    quantiles[1] AS p50_s, quantiles[2] AS p95_s, quantiles[3] AS p99_s, max_s
FROM tails
ORDER BY agent, level, tool, source, version, mode
