-- What became of the steps that were chosen for each candidate.
SELECT scope.agent, candidate, mode, result, count(*) AS steps
FROM shadow_steps
JOIN scope USING (run_id)
GROUP BY ALL
