-- The runs of the trial that this one opens, in order. A shadow takes its mirrored run's place.
WITH of_case AS (
    SELECT
        *,
        coalesce(conversation_id, CASE WHEN parent_run_id IS NOT NULL THEN trace_id END, run_id)
            AS chat
    FROM stored.runs
    WHERE agent = $agent AND case_id = $case_id
)
SELECT
    member.revision, member.run_id, member.trace_id, member.mirrored_run_id, member.status, member.success,
    member.steps, member.cost_usd
FROM of_case AS opening
JOIN of_case AS member
    ON member.chat = opening.chat
    AND member.version IS NOT DISTINCT FROM opening.version
    AND member.definition IS NOT DISTINCT FROM opening.definition
JOIN of_case AS original ON original.run_id = coalesce(member.mirrored_run_id, member.run_id)
WHERE opening.run_id = $run_id
  AND coalesce(member.trial = opening.trial, true)
  AND (member.run_id = $run_id OR NOT $alone)
ORDER BY coalesce(original.started_at, original.received_at), member.run_id
