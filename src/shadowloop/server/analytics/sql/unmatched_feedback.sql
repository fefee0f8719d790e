-- Returns, for each agent, how many runs, conversations and cases have feedback that matches no run.
SELECT
    agent,
    count(*) AS pieces,
    arg_max(coalesce(run_id, conversation_id, case_id), given_at) AS example
FROM stored.feedback
WHERE len(run_ids) = 0 AND NOT is_replaced
GROUP BY agent
ORDER BY pieces DESC, agent
LIMIT 5
