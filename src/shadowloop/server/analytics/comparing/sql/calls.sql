SELECT run_id, step, tool, arguments, left(result, $longest + 1) AS result, failed, effect
FROM stored.tool_calls
WHERE revision BETWEEN $oldest AND $newest AND run_id IN (SELECT unnest($run_ids))
ORDER BY position
