-- Creates `periods`: each agent's period, whose trend runs from `first_s` to `last_s`. With $widen,
-- an agent that has no live run in the period is shown over all time.
CREATE TEMP TABLE periods AS
WITH activity AS (
    SELECT
        agent,
        max(seen_at) FILTER (source = 'live') AS last_seen,
        min(started_at) FILTER (source = 'live') AS first_started,
        max(started_at) FILTER (source = 'live') AS last_started
    FROM listed_runs
    WHERE $agent IS NULL OR agent = $agent
    GROUP BY agent
),
with_start AS (
    SELECT *, if($widen AND (last_seen >= $since) IS NOT TRUE, NULL, $since::TIMESTAMPTZ) AS since
    FROM activity
)
SELECT
    agent, last_seen, since,
    floor(epoch(greatest(since, first_started))) AS first_s,
    floor(epoch(greatest(last_started, if(since IS NULL, NULL, $now::TIMESTAMPTZ)))) + 1 AS last_s
FROM with_start
