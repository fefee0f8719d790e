-- The runs of each compared trial. A comparison names only the first, whose id is the trial's.
CREATE TEMP TABLE trial_members AS
WITH recorded AS (
    SELECT
        *,
        coalesce(conversation_id, CASE WHEN parent_run_id IS NOT NULL THEN trace_id END, run_id)
            AS chat
    FROM runs
    WHERE agent = $agent AND mirrored_run_id IS NULL
),
compared AS (
    SELECT reference_run_id AS run_id FROM trial_comparisons
    UNION
    SELECT candidate_run_id FROM trial_comparisons
)
SELECT
    opening.run_id AS trial_id,
    member.run_id, member.success, member.status, member.tool_calls, member.steps, member.cost_usd,
    member.conversation_id IS NOT NULL AS can_continue,
    epoch(least(member.started_at, member.received_at)) AS began_s,
    least(
        epoch(coalesce(member.ended_at, member.received_at)),
        epoch(member.received_at) + coalesce(member.duration_s, 0) + 60
    ) AS active_s
FROM recorded AS opening
SEMI JOIN compared USING (run_id)
JOIN recorded AS member
    ON member.case_id = opening.case_id
    AND member.chat = opening.chat
    AND member.version IS NOT DISTINCT FROM opening.version
WHERE coalesce(member.trial = opening.trial, true)
