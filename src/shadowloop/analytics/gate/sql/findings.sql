-- Without their details, which can quote a conversation.
SELECT rule, count(DISTINCT run_id) AS runs
FROM findings
SEMI JOIN candidate_runs USING (run_id)
GROUP BY rule
ORDER BY runs DESC, rule
