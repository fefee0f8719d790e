-- Returns the versions that an agent's own runs may have had in live traffic, the newest first.
SELECT
    agent,
    coalesce(version, 'unversioned') AS version,
    count(*) AS runs,
    epoch(max(coalesce(active_at, received_at))) AS active_s
FROM stored.runs
WHERE ($agent IS NULL OR agent = $agent)
  AND source = 'live'
  AND trial IS NULL
  AND (complete OR version IS NOT NULL)
GROUP BY ALL
ORDER BY min(coalesce(started_at, received_at)) DESC, agent, version
