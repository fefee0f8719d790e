-- Returns the models of the reference's newest runs, the commonest first.
WITH newest AS (
    SELECT run_id
    FROM stored.runs
    JOIN stored.agents USING (agent)
    WHERE agent = $agent AND version IS NOT DISTINCT FROM reference AND source IN ('live', 'human')
    ORDER BY coalesce(started_at, received_at) DESC, run_id
    LIMIT 1000
)
SELECT model
FROM stored.steps
SEMI JOIN newest USING (run_id)
WHERE model IS NOT NULL
GROUP BY model
ORDER BY count(*) DESC, model
