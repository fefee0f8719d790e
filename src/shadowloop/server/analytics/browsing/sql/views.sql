-- Creates `listed_runs` and `listed_findings`, which the other queries in this folder read. An
-- imported transcript may have no times, and is then as old as its import.
CREATE TEMP VIEW listed_runs AS
SELECT
    revision, run_id, agent, coalesce(version, 'unversioned') AS version, source, mode, case_id, trial,
    conversation_id, parent_run_id, mirrored_run_id, trace_id, definition, started_at,
    coalesce(started_at, received_at) AS seen_at, duration_s, complete, status, success, steps,
    tool_calls, input_tokens, output_tokens, peak_context_tokens, cost_usd, labels
FROM stored.runs;

CREATE TEMP VIEW listed_findings AS
SELECT
    run_id, step, rule, detail, evidence, judge_model,
    CASE
        WHEN is_assertion THEN 'assertion'
        WHEN rule IN ('blocked_connection', 'blocked_write', 'hosted_tool') THEN 'side_effect'
        WHEN is_warning THEN 'warning'
        ELSE 'trip'
    END AS kind
FROM stored.findings;
