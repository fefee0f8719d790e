-- Returns one page of the runs that match the search.
WITH page AS (
    FROM matching ORDER BY sort_key DESC NULLS LAST, seen_at DESC, run_id LIMIT $limit OFFSET $offset
)
SELECT listed_runs.*
FROM listed_runs
JOIN page USING (revision, run_id)
ORDER BY sort_key DESC NULLS LAST, page.seen_at DESC, run_id
