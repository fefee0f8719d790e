-- Returns each agent in the report, with its reference and its number of runs.
SELECT
    agent,
    coalesce(any_value(known.reference), 'unversioned') AS reference,
    count(*) FILTER (NOT is_mirror) AS runs,
    count(*) FILTER (NOT is_mirror AND NOT complete) AS incomplete_runs
FROM scope
LEFT JOIN stored.agents AS known USING (agent)
GROUP BY agent
ORDER BY agent
