-- Returns, for each agent and rule, how many live runs in the period have a finding.
SELECT agent, rule, kind, count(DISTINCT run_id) AS runs, count(judge_model) > 0 AS model_labelled
FROM listed_findings
JOIN period_runs USING (run_id)
WHERE source = 'live'
GROUP BY agent, rule, kind
ORDER BY runs DESC, rule, kind
