-- Returns the runs whose prompts show whether the reference's vary, the newest first. They are the
-- last three of each of the $newest conversations, and of about $earlier that are spread over the
-- rest. Those show a date, which many conversations in a row have in common.
WITH recorded AS (
    SELECT
        run_id, trace_id, conversation_key, labels,
        epoch(coalesce(started_at, received_at)) AS started_s
    FROM stored.runs
    JOIN stored.agents USING (agent)
    WHERE agent = $agent AND version IS NOT DISTINCT FROM reference
      AND source IN ('live', 'human') AND complete AND steps > 0
),
ranked AS (
    SELECT
        conversation_key,
        min(started_s) AS began_s,
        row_number() OVER (ORDER BY min(started_s) DESC, conversation_key) AS place,
        count(*) OVER () AS total
    FROM recorded
    GROUP BY conversation_key
    HAVING $since_s IS NULL OR began_s >= $since_s
)
SELECT run_id, trace_id, conversation_key, labels, began_s
FROM recorded
JOIN ranked USING (conversation_key)
WHERE place <= $newest OR (total - place) % (total // $earlier + 1) = 0
QUALIFY row_number() OVER (PARTITION BY conversation_key ORDER BY started_s DESC, run_id) <= 3
ORDER BY place, started_s DESC, run_id
