-- A run that is part of no conversation goes by its case.
SELECT
    agent,
    coalesce(conversation_id, case_id) AS id,
    count(*) FILTER (mirrored_run_id IS NULL) AS runs,
    count(mirrored_run_id) AS shadow_runs
FROM stored.runs
SEMI JOIN leaving USING (revision)
GROUP BY ALL
ORDER BY ALL
