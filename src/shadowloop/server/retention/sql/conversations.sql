-- The conversations being removed, each under the id by which a user can name it. For a run with
-- no conversation id that is its case, and not its `conversation_key`.
SELECT
    agent,
    coalesce(conversation_id, case_id) AS id,
    count(*) FILTER (mirrored_run_id IS NULL) AS runs,
    count(mirrored_run_id) AS shadow_runs
FROM stored.runs
SEMI JOIN removed_traces USING (revision)
GROUP BY ALL
ORDER BY ALL
