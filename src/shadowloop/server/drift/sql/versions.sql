-- Returns how much live traffic each version of each agent has, and when it last had any.
WITH live AS (
    SELECT
        revision, agent, coalesce(version, 'unversioned') AS version, started_at,
        conversation_id IS NOT NULL OR NOT complete AS may_continue,
        epoch(coalesce(ended_at, started_at, received_at)) AS ended_s
    FROM runs_by_server_clock
    WHERE source = 'live'
)
SELECT
    agent, version,
    count(*) AS runs,
    count(started_at) AS timed_runs,
    max(ended_s) AS last_s,
    coalesce(max(ended_s) FILTER (may_continue), 0) AS last_open_s,
    max(revision) AS revision
FROM live
WHERE ended_s <= $now_s
GROUP BY ALL
ORDER BY ALL
