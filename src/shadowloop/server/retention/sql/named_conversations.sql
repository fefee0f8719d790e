-- The conversations that have a trace with one of these names, other than the traces in $excluding.
WITH found AS (
    SELECT revision, trace_id
    FROM stored.traces
    ANTI JOIN (SELECT unnest($excluding::VARCHAR[]) AS trace_id) USING (trace_id)
    WHERE list_has_any(names || users, $names::VARCHAR[])
)
SELECT DISTINCT coalesce(conversation_id, case_id, found.trace_id) AS id
FROM found
LEFT JOIN stored.runs USING (revision)
ORDER BY id
