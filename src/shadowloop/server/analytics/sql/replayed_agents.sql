-- Returns how many replayed runs each agent has.
SELECT agent, count(*) AS runs
FROM runs
WHERE source = 'replay' AND ($agent IS NULL OR agent = $agent)
GROUP BY agent
ORDER BY agent
