-- The pairs that are evidence for some limit, the newest conversation first. `place` is the
-- conversation's in the gate's order, from 0.
WITH placed AS (
    SELECT unit, row_number() OVER (ORDER BY began_s, unit) - 1 AS place FROM units
),
flagged AS (
    SELECT
        paired_run_id AS candidate_run_id,
        bool_or(list_contains($trip_rules, rule)) AS trips,
        bool_or(is_assertion AND judge_model IS NULL) AS breaks_assertion
    FROM findings
    JOIN candidate_runs USING (run_id)
    GROUP BY ALL
)
SELECT
    place, is_control, case_id, pair.reference_run_id, pair.candidate_run_id, pair.step, kind,
    hex(pattern) AS pattern, verdict, can_be_reviewed,
    acted AND NOT (is_control AND failed) AS evidence,
    kind <> 'same' OR missed OR extra AS diverged,
    NOT won AND if(is_control, missed AND NOT failed, missed OR failed) AS missed,
    NOT won AND extra AND NOT (is_control AND failed) AS extra,
    won AND (missed OR extra OR candidate_handoff <> reference_handoff) AS forgiven,
    failed,
    candidate_handoff AND NOT reference_handoff AS more_handoffs,
    reference_handoff AND NOT candidate_handoff AS fewer_handoffs,
    coalesce(trips, false) AS tripped,
    coalesce(breaks_assertion, false) AS broke_assertion,
    verdict IS NOT NULL AS reviewed,
    -- It stands for the pair in the queue, and says nothing of it.
    CASE WHEN can_be_reviewed THEN
        md5(concat_ws(' ', pair.reference_run_id, pair.candidate_run_id, pair.step, difference))
    END AS ticket
FROM weighed($evidence) AS pair
JOIN placed USING (unit)
JOIN (SELECT run_id, case_id FROM runs) AS ours ON ours.run_id = pair.candidate_run_id
LEFT JOIN flagged USING (candidate_run_id)
LEFT JOIN (
    SELECT reference_run_id, candidate_run_id, step, pattern FROM divergences
) AS shaped ON shaped.candidate_run_id = pair.candidate_run_id
    AND shaped.reference_run_id = pair.reference_run_id
    AND shaped.step IS NOT DISTINCT FROM pair.step
WHERE acted OR diverged OR candidate_handoff <> reference_handoff OR tripped OR broke_assertion
ORDER BY place DESC, is_control, pair.candidate_run_id, pair.step, pair.reference_run_id
