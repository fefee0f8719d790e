-- Returns every agent and version that the gate can be asked about, with its number of runs.
SELECT agent, coalesce(version, 'unversioned') AS version, sum(runs) AS runs
FROM stored.conversations
GROUP BY ALL
UNION ALL
SELECT DISTINCT agent, coalesce(candidate, 'unversioned'), 0
FROM stored.pair_summaries
