-- Returns the tool calls of these runs in order. A result keeps one character too many, so that the
-- caller can tell that it was cut.
SELECT run_id, step, tool, arguments, left(result, $max_length + 1) AS result, failed, effect
FROM stored.tool_calls
WHERE revision BETWEEN $oldest AND $newest AND run_id IN (SELECT unnest($run_ids))
ORDER BY position
