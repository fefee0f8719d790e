-- Returns the rules with findings in most of the runs that match the search.
SELECT rule, kind, count(DISTINCT run_id) AS runs, count(judge_model) > 0 AS model_labelled
FROM listed_findings
SEMI JOIN matching USING (run_id)
GROUP BY rule, kind
ORDER BY runs DESC, rule, kind
LIMIT 20
