-- Returns the pairs that count towards some limit, the newest conversation first, with a column for
-- each filter of the page. `conversation_index` counts from 0 in the gate's order.
WITH flagged AS (
    SELECT
        coalesce(trial_id, run_id) AS candidate_run_id,
        bool_or(list_contains($trip_rules, rule) AND NOT is_warning) AS tripped,
        bool_or(is_assertion) AS broke_assertion
    FROM findings
    LEFT JOIN stored.trial_runs USING (run_id)
    GROUP BY ALL
),
listed AS (
    SELECT
        conversation_index, is_control, pair.case_id, pair.reference_run_id, pair.candidate_run_id, pair.step,
        pair.kind, limits, hex(pattern) AS pattern, verdict, reviewer,
        pair.kind = 'failed' AS failed,
        NOT (is_control AND failed) AS is_answer,
        is_answer AND (reference_writes + candidate_writes > 0 OR len(limits) > 0) AS evidence,
        diverged OR (is_answer AND len(limits) > 0) AS diverged,
        is_answer AND list_contains(limits, 'missed_writes') AS missed,
        is_answer AND list_contains(limits, 'extra_writes') AS extra,
        is_answer AND list_has_any(limits, ['missed_reads', 'extra_reads']) AS reads,
        is_answer AND list_has_any(limits, ['stopped_early', 'kept_going']) AS stopping,
        is_answer AND list_has_any(
            limits, ['differing_replies', 'differing_prose', 'added_refusals', 'added_cut_replies']
        ) AS texts,
        list_contains(limits, 'more_handoffs') AS more_handoffs,
        is_answer AND list_contains(limits, 'fewer_handoffs') AS fewer_handoffs,
        coalesce(tripped, false) AS tripped,
        coalesce(broke_assertion, false) AS broke_assertion,
        is_forgiven AND len(limits) > 0 AS forgiven,
        verdict IS NOT NULL AS reviewed
    FROM pairs AS pair
    LEFT JOIN flagged USING (candidate_run_id)
    LEFT JOIN (
        SELECT reference_run_id, candidate_run_id, step, pattern FROM divergences
    ) AS patterned ON patterned.candidate_run_id = pair.candidate_run_id
        AND patterned.reference_run_id = pair.reference_run_id
        AND patterned.step IS NOT DISTINCT FROM pair.step
    LEFT JOIN stored.reviews AS review ON review.candidate_run_id = pair.candidate_run_id
        AND review.reference_run_id = pair.reference_run_id
        AND review.step IS NOT DISTINCT FROM pair.step
        AND review.difference = pair.digest
)
FROM listed
ORDER BY conversation_index DESC, is_control, candidate_run_id, step, reference_run_id
