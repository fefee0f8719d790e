SELECT agent, rule, kind, count(DISTINCT run_id) AS runs, count(judge_model) > 0 AS model_labelled
FROM flags
JOIN period_runs USING (run_id)
WHERE source = 'live'
GROUP BY agent, rule, kind
ORDER BY runs DESC, rule, kind
