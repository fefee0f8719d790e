-- Returns the tools whose results add most to the context, in tokens estimated from their text.
SELECT
    agent, tool,
    count(*) AS calls,
    sum(result_tokens)::BIGINT AS tokens,
    avg(result_tokens) AS mean_tokens,
    max(result_tokens) AS max_tokens,
    arg_max(run_id, (result_tokens, run_id)) AS largest_run_id
FROM scope
JOIN tool_calls USING (run_id)
WHERE result_tokens IS NOT NULL AND NOT is_mirror  -- a shadow is handed the same results again
GROUP BY agent, tool
QUALIFY row_number() OVER (PARTITION BY agent ORDER BY tokens DESC, tool) <= 10
ORDER BY agent, tokens DESC, tool
