-- Returns the newest feedback that is about a run.
SELECT
    CASE WHEN run_id IS NOT NULL THEN 'run' WHEN case_id IS NULL THEN 'conversation' ELSE 'case' END
        AS about,
    success, left(comment, 4000) AS comment, given_at, is_replaced
FROM stored.feedback
WHERE list_contains(run_ids, $run_id)
ORDER BY is_replaced, given_at DESC
LIMIT 20
