-- Returns the first finding of each rule in each of these runs.
SELECT run_id, step, rule, kind, left(detail, 300) AS detail, NULL AS evidence, judge_model
FROM listed_findings
WHERE run_id IN (SELECT unnest($run_ids::VARCHAR[]))
QUALIFY row_number() OVER (PARTITION BY run_id, rule ORDER BY step, detail, kind, judge_model) = 1
ORDER BY kind = 'warning', step, rule
