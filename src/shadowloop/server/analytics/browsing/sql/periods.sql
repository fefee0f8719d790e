-- Each agent's period. With $widen, an agent that had no live run in it is shown over all time.
-- Its trend runs from `first_s` to `last_s`.
CREATE TEMP TABLE periods AS
WITH seen AS (
    SELECT
        agent,
        max(seen_at) FILTER (source = 'live') AS last_seen,
        min(started_at) FILTER (source = 'live') AS first_started,
        max(started_at) FILTER (source = 'live') AS last_started
    FROM listed
    WHERE $agent IS NULL OR agent = $agent
    GROUP BY agent
),
chosen AS (
    SELECT *, if($widen AND (last_seen >= $since) IS NOT TRUE, NULL, $since::TIMESTAMPTZ) AS since
    FROM seen
)
SELECT
    agent, last_seen, since,
    floor(epoch(greatest(since, first_started))) AS first_s,
    floor(epoch(greatest(last_started, if(since IS NULL, NULL, $now::TIMESTAMPTZ)))) + 1 AS last_s
FROM chosen
