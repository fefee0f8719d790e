-- The live runs that have ended since this candidate last answered, and what it made of them.
WITH attempts AS MATERIALIZED (
    SELECT run_id, result, started_at
    FROM stored.shadow_steps
    WHERE agent = $agent AND candidate = $candidate AND definition = $definition
),
since AS (
    SELECT greatest($since_s, epoch(max(started_at) FILTER (result = 'answered'))) AS since_s
    FROM attempts
),
results AS (
    SELECT run_id, arg_max(result, (result <> 'left_out', steps, result)) AS result
    FROM (SELECT run_id, result, count(*) AS steps FROM attempts GROUP BY ALL)
    GROUP BY run_id
)
SELECT
    run_id, conversation_key, labels, result, epoch(started_at) AS started_s,
    version IS NOT DISTINCT FROM reference AS is_reference
FROM stored.runs
JOIN stored.agents USING (agent)
LEFT JOIN results USING (run_id)
WHERE agent = $agent AND source = 'live' AND run_id <> trace_id AND complete AND steps > 0
  AND epoch(active_at) > (FROM since) AND active_at < to_timestamp($until_s)
  AND coalesce(result, '') NOT IN ('answered', 'left_out')
ORDER BY active_at DESC, run_id
LIMIT $max_runs
