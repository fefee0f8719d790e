SELECT run_id, step, tool, arguments, left(result, $longest + 1) AS result, failed, effect
FROM stored.tool_calls
WHERE run_id IN (SELECT unnest($run_ids))
ORDER BY position
