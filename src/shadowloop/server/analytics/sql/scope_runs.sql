-- Creates `scope`: the runs that the report covers. A shadow is as old as the run that it mirrors.
-- `cohort` is a digest of a version's names, because millions of rows are grouped and sorted by it.
CREATE TEMP TABLE scope AS
WITH recorded AS NOT MATERIALIZED (
    SELECT *
    FROM runs
    WHERE mirrored_run_id IS NULL AND source <> 'replay'
      AND ($agent IS NULL OR agent = $agent)
      AND ($since_us IS NULL OR epoch_us(coalesce(started_at, received_at)) >= $since_us)
),
shadows AS (
    SELECT runs.*
    FROM runs
    SEMI JOIN recorded ON runs.mirrored_run_id = recorded.run_id
    SEMI JOIN newest ON runs.agent = newest.agent
        AND runs.version = newest.candidate
        AND runs.definition = newest.definition
)
SELECT
    run_id, agent, coalesce(version, 'unversioned') AS version, source, mode, case_id, complete,
    status, success, duration_s, steps, tool_calls, input_tokens, output_tokens, cost_usd,
    started_at,
    mirrored_run_id IS NOT NULL AS is_mirror,
    digest((agent, coalesce(version, 'unversioned'), source, mode)) AS cohort
FROM (FROM recorded UNION ALL FROM shadows)
