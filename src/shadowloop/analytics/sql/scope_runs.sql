-- The runs that the report covers. A shadow is as old as the run that it mirrors.
-- Digests stand for names where millions of rows are grouped or sorted by them.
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
    status, success, duration_s, steps, tool_calls, input_tokens, output_tokens, cost_usd, trial,
    started_at,
    coalesce(started_at, received_at) AS seen_at,
    mirrored_run_id IS NOT NULL AS is_mirror,
    digest((agent, coalesce(version, 'unversioned'), source, mode)) AS cohort,
    -- A sub-agent's context starts afresh with each call, but all calls in a run are one trial.
    digest(if(parent_run_id IS NULL, coalesce(conversation_id, run_id), run_id)) AS thread,
    digest(coalesce(conversation_id, if(parent_run_id IS NULL, run_id, trace_id))) AS chat
FROM (FROM recorded UNION ALL FROM shadows)
