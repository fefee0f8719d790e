-- When each agent's newest live run arrived, and how many of its runs are unfinished.
SELECT
    agent,
    epoch(max(received_at)) AS last_run_s,
    count(*) FILTER (NOT complete) AS incomplete_runs
FROM scope
WHERE source = 'live'
GROUP BY agent
