-- Returns each agent's number of runs, with the most live runs first.
SELECT agent, count(*) AS runs, count(*) FILTER (source = 'live') AS live_runs
FROM stored.runs
WHERE source <> 'shadow'
GROUP BY agent
ORDER BY live_runs DESC, agent
