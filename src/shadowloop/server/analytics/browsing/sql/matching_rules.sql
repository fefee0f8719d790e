SELECT rule, kind, count(DISTINCT run_id) AS runs, count(judge_model) > 0 AS model_labelled
FROM flags
SEMI JOIN matching USING (run_id)
GROUP BY rule, kind
ORDER BY runs DESC, rule, kind
LIMIT 20
