-- A row for each trial of `member_runs`. An operator's list of decisions has no steps.
CREATE OR REPLACE TEMP TABLE trials AS
WITH depths AS (
    SELECT trial_id, max(turn) AS turns FROM stored.steps JOIN member_runs USING (run_id) GROUP BY ALL
),
totals AS (
    SELECT
        trial_id,
        list(run_id ORDER BY position) AS run_ids,
        list(DISTINCT trace_id) AS trace_ids,
        sum(steps) AS steps,
        bool_or(status IN ('error', 'tripped', 'cancelled')) IS TRUE AS stopped,
        min(received_at) AS received_at
    FROM member_runs
    GROUP BY trial_id
),
summaries AS (
    SELECT trial_id, case_id, source, version, trial, complete, success, began_at
    FROM stored.conversations
)
SELECT
    * EXCLUDE (turns),
    coalesce(turns, len(run_ids)) AS turns,
    NOT coalesce(success, NOT stopped) AS failed,
    complete
        AND (steps > 0 OR source = 'live')
        AND ($version::TEXT IS NULL OR version = $version) IS TRUE
        AND ($since::TIMESTAMPTZ IS NULL OR began_at >= $since) AS is_wanted
FROM totals
JOIN summaries USING (trial_id)
LEFT JOIN depths USING (trial_id)
