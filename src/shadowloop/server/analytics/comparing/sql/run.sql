-- Returns the fields that identify one run.
SELECT
    run_id, trace_id, agent, coalesce(version, 'unversioned') AS version, source, mode, case_id,
    trial, mirrored_run_id, definition
FROM stored.runs
WHERE run_id = $run_id
