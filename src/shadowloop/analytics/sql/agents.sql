SELECT
    agent,
    coalesce(any_value(known.reference), 'unversioned') AS reference,
    count(*) FILTER (mode IS DISTINCT FROM 'step') AS runs,
    count(*) FILTER (mode IS DISTINCT FROM 'step' AND NOT complete) AS incomplete_runs
FROM scope
LEFT JOIN stored.agents AS known USING (agent)
GROUP BY agent
ORDER BY agent
