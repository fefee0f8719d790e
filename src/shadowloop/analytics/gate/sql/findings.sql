-- Without their details, which can quote a conversation.
SELECT rule, coalesce(is_assertion, false) AS is_assertion, count(DISTINCT run_id) AS runs
FROM findings
SEMI JOIN candidate_runs USING (run_id)
WHERE judge_model IS NULL
GROUP BY ALL
ORDER BY runs DESC, rule
