-- What has come of judging an agent's runs, with the commonest reason for each result.
SELECT result, count(*) AS runs, mode(reason) AS reason
FROM stored.judged_runs
JOIN stored.runs USING (run_id)
WHERE agent = $agent AND result IS NOT NULL
GROUP BY result
ORDER BY runs DESC, result
