-- Returns the tools that write or hand off in the sampled conversations.
SELECT DISTINCT tool
FROM stored.tool_calls
JOIN sampled_runs USING (revision, run_id)
WHERE effect IS DISTINCT FROM 'read'
