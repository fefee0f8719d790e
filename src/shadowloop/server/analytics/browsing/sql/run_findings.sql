-- Returns a run's findings, in the order of its steps.
SELECT step, rule, kind, left(detail, 1000) AS detail, evidence, judge_model
FROM listed_findings
WHERE run_id = $run_id
ORDER BY step NULLS FIRST, rule, detail, evidence
LIMIT 200
