-- Creates `period_runs`: the runs in each agent's period, each with its bucket of the trend.
CREATE TEMP TABLE period_runs AS
WITH flagged AS (
    SELECT run_id, bool_or(kind = 'trip') AS tripped, bool_or(kind = 'assertion') AS failed_assertion
    FROM listed_findings
    GROUP BY run_id
)
SELECT
    run_id, agent, version, source, mode, status, success, duration_s, cost_usd,
    -- A step-mode shadow only chooses its calls, so it cannot loop.
    if(mode = 'step', NULL, tripped IS TRUE) AS tripped,
    failed_assertion,
    floor((epoch(started_at) - first_s) / ceil((last_s - first_s) / $buckets))::INTEGER AS bucket
FROM listed_runs
JOIN periods USING (agent)
LEFT JOIN flagged USING (run_id)
WHERE since IS NULL OR seen_at >= since
