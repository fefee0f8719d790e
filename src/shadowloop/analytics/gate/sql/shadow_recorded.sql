-- The agent's own runs, with what the candidate made of each, in the conversations that it has begun
-- or may yet be given. Runs that cannot be mirrored show that a conversation is still going on.
CREATE TEMP TABLE recorded AS
WITH taken AS (
    SELECT
        run_id,
        count(*) AS taken_steps,
        count(*) FILTER (is_judged) AS judged_steps,
        min(step) FILTER (is_judged) AS first_judged_step,
        count(*) FILTER (is_left_out) AS left_out_steps,
        bool_or(is_judged AND NOT control_is_in) AS lacks_control,
        bool_or(is_judged AND NOT control_answered) AS control_falls_short,
        bool_or(control_answered AND NOT is_judged) AS control_goes_further,
        min(started_s) AS first_shadow_s,
        max(started_s) FILTER (is_judged) AS last_shadow_s
    FROM taken_steps
    GROUP BY run_id
),
own AS NOT MATERIALIZED (
    SELECT
        *,
        coalesce(conversation_id, run_id) AS unit,
        -- A sender whose clock runs ahead must not keep its conversations open.
        least(
            epoch(coalesce(ended_at, received_at)), epoch(received_at) + coalesce(duration_s, 0) + 60
        ) AS active_s
    FROM runs
    WHERE agent = $agent AND source IN ('live', 'human')
),
in_play AS (
    SELECT unit FROM own WHERE active_s > $since_s OR run_id IN (SELECT run_id FROM taken)
)
SELECT
    run_id, steps, tool_calls, status, labels, unit, active_s,
    conversation_id IS NOT NULL AS can_continue,
    run_id = trace_id AS is_transcript,
    epoch(least(started_at, received_at)) AS began_s,
    complete AND steps > 0 AND coalesce(version, 'unversioned') = $mirrored AS can_be_mirrored,
    can_be_mirrored AND taken_steps IS NOT NULL AS is_taken,
    taken.* EXCLUDE (run_id)
FROM own
SEMI JOIN in_play USING (unit)
LEFT JOIN taken USING (run_id)
