-- Returns the rules that have findings in these runs.
SELECT rule, bool_or(judge_model IS NOT NULL) AS is_model_labelled
FROM stored.findings
WHERE run_id IN (SELECT unnest($run_ids))
GROUP BY rule
ORDER BY rule
