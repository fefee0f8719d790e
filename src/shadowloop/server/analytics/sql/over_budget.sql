-- Returns the work that waits for budget: steps and judges' questions by definition, and runs to
-- judge.
SELECT 'step' AS work, candidate, definition, count(*) AS waiting
FROM stored.shadow_steps
WHERE agent = $agent AND result = 'over_budget'
GROUP BY ALL
UNION ALL
SELECT 'question', candidate, definition, count(*)
FROM stored.judge_questions
WHERE agent = $agent AND result = 'over_budget'
GROUP BY ALL
UNION ALL
SELECT 'run', NULL, NULL, count(*)
FROM stored.judged_runs
SEMI JOIN (SELECT run_id FROM stored.runs WHERE agent = $agent) USING (run_id)
WHERE result = 'over_budget'
