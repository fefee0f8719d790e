-- Runs that were sent to a judge, or should have been, and have no verdict.
SELECT agent, count(*) AS runs, mode(reason) AS reason
FROM scope
JOIN judged_runs USING (run_id)
WHERE result NOT IN ('passed', 'broken')
GROUP BY agent
ORDER BY agent
