-- Returns the reference's conversations that began since a time, the newest first. That is the
-- gate's order, reversed. `is_begun` says whether the candidate has been given any part of one.
WITH begun AS (
    SELECT DISTINCT trial_id
    FROM stored.pair_summaries
    WHERE agent = $agent AND candidate = $candidate AND definition = $definition
)
SELECT
    conversation_key,
    epoch(min(began_at)) AS began_s,
    epoch(max(active_at)) AS active_s,
    bool_or(can_continue) AS can_continue,
    count(begun.trial_id) > 0 AS is_begun
FROM stored.conversations
JOIN stored.agents USING (agent)
LEFT JOIN begun USING (trial_id)
WHERE agent = $agent AND version IS NOT DISTINCT FROM reference AND source IN ('live', 'human')
GROUP BY conversation_key
HAVING $since_s IS NULL OR began_s >= $since_s
ORDER BY began_s DESC, min(trial_id) DESC
