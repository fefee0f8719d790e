-- Returns the runs that are related to one run: for each kind of relation, the nearest in time.
WITH compared AS (
    SELECT
        if(reference_run_id = $run_id, candidate_run_id, reference_run_id) AS run_id,
        bool_or(reference_run_id <> $run_id) AS is_reference,
        bool_or(diverged) AS diverged
    FROM stored.comparisons
    WHERE $run_id IN (reference_run_id, candidate_run_id)
    GROUP BY 1
),
related AS (
    SELECT
        revision, run_id, seen_at, is_reference, diverged,
        CASE
            WHEN run_id = $parent_run_id THEN 'parent'
            WHEN parent_run_id = $run_id THEN 'sub-agent'
            WHEN run_id = $mirrored_run_id THEN 'mirrored'
            WHEN mirrored_run_id = $run_id THEN 'shadow'
            WHEN is_reference IS NOT NULL THEN 'compared'
            WHEN conversation_id = $conversation_id
                AND mirrored_run_id IS NULL AND parent_run_id IS NULL THEN 'conversation'
        END AS relation
    FROM listed_runs
    LEFT JOIN compared USING (run_id)
    WHERE run_id <> $run_id
),
nearest AS MATERIALIZED (
    SELECT * EXCLUDE (seen_at)
    FROM related
    WHERE relation IS NOT NULL
    QUALIFY row_number() OVER (
        PARTITION BY relation ORDER BY abs(epoch(seen_at) - epoch($seen_at::TIMESTAMPTZ)), run_id
    ) <= 30
)
-- Joining on the revision lets whole row groups go unread.
FROM listed_runs
JOIN nearest USING (revision, run_id)
ORDER BY seen_at, run_id
