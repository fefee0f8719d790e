-- When each agent's conversations began, by the minute, and when it was last active.
WITH conversations AS (
    SELECT
        agent,
        floor(min(epoch(started_at)) / 60) * 60 AS minute_s,
        max(greatest(epoch(received_at), least(epoch(active_at), $now_s))) FILTER (
            sender IS NOT NULL
            OR epoch(received_at) - epoch(coalesce(ended_at, started_at)) < $max_delay_s
        ) AS last_s
    FROM runs_by_server_clock
    WHERE started_at >= to_timestamp($since_s) AND source = 'live' AND run_id <> trace_id
    GROUP BY agent, digest(conversation_key)
),
minutes AS (
    SELECT agent, minute_s, count(*) AS begun, max(last_s) AS last_s FROM conversations GROUP BY ALL
)
SELECT
    agent,
    max(last_s) AS last_s,
    list(minute_s ORDER BY minute_s) AS minutes_s,
    list(begun ORDER BY minute_s) AS begun
FROM minutes
GROUP BY agent
HAVING max(last_s) IS NOT NULL
