-- Returns the steps of these runs in order.
SELECT run_id, step, turn, error
FROM stored.steps
WHERE revision BETWEEN $oldest AND $newest AND run_id IN (SELECT unnest($run_ids))
ORDER BY step
