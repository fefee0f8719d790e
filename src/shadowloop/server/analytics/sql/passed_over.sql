-- Returns, by reason, the recorded runs that this candidate has no outcome for and that `serve`
-- will not take. The sample and the labels are applied afterwards, to the runs of pending.sql.
SELECT
    CASE
        WHEN NOT complete
            THEN if(epoch_us(coalesce(active_at, received_at)) < $quiet_since_us, 'incomplete', NULL)
        WHEN version IS DISTINCT FROM reference THEN 'other_version'
        WHEN steps = 0 THEN 'no_steps'
        WHEN $since_us IS NULL OR epoch_us(active_at) >= $since_us THEN NULL
        WHEN epoch_us(received_at) >= $since_us THEN 'history'
        ELSE 'earlier'
    END AS reason,
    count(*) AS runs
FROM stored.runs
JOIN stored.agents USING (agent)
ANTI JOIN (
    SELECT run_id FROM stored.shadow_steps
    WHERE agent = $agent AND candidate = $candidate AND definition = $definition
) USING (run_id)
WHERE agent = $agent AND source IN ('live', 'human')
GROUP BY reason
HAVING reason IS NOT NULL
ORDER BY reason
