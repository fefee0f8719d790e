-- The best few trials of these cases, and the first that people did.
SELECT
    case_id, trial_id, source, version, run_ids, trace_ids, success, failed, is_wanted,
    (
        SELECT coalesce(list(DISTINCT rule), [])
        FROM stored.findings JOIN member_runs USING (run_id)
        WHERE member_runs.trial_id = ranked_trials.trial_id AND judge_model IS NULL AND NOT is_warning
    ) AS broken
FROM ranked_trials
WHERE case_id IN (SELECT unnest($cases::TEXT[])) AND complete
QUALIFY rank <= $max_trials
    OR (source = 'human' AND row_number() OVER (PARTITION BY case_id, source ORDER BY rank) = 1)
ORDER BY case_id, rank
