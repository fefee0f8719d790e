-- The finished live runs, by status and success.
SELECT
    agent, version,
    coalesce(status, 'unknown') AS status,
    coalesce(success::TEXT, 'unknown') AS success,
    count(*) AS runs
FROM scope
WHERE source = 'live' AND complete
GROUP BY ALL
