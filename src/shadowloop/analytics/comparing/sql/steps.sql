SELECT run_id, step, turn, error
FROM stored.steps
WHERE run_id IN (SELECT unnest($run_ids))
ORDER BY step
