-- Returns how many of each candidate's steps had each result, and why.
SELECT
    agent, candidate, mode, result, reason, count(*) AS steps, count(*) FILTER (masked) AS masked_steps,
    list_histogram(flatten(list(left_out) FILTER (len(left_out) > 0))) AS left_out
FROM shadow_steps
SEMI JOIN newest USING (agent, candidate, mode, definition)
SEMI JOIN scope USING (run_id)
GROUP BY ALL
ORDER BY agent, candidate, mode, steps DESC, result, reason
