-- Creates `loop_calls`: all of a task's calls of each tool that failed in it. Calls with other
-- arguments in the same step were chosen before the error was seen, so they neither retry it nor
-- recover from it.
CREATE TEMP TABLE loop_calls AS
WITH failing_tools AS (
    SELECT DISTINCT task, tool
    FROM stored.tool_calls
    JOIN loop_runs USING (run_id)
    SEMI JOIN loop_tasks USING (task)
    WHERE failed
),
run_tools AS MATERIALIZED (
    SELECT task, run_id, run_order, tool FROM loop_runs JOIN failing_tools USING (task)
),
executed_calls AS (
    SELECT
        task, run_id, step, tool, digest(json_normalize(arguments)) AS arguments, duration_s,
        coalesce(failed, false) AS failed,
        failed IS false AS worked,
        (run_order << 32) + position AS call_order,
        (run_order << 32) + coalesce(step, 0) AS step_order
    FROM stored.tool_calls
    JOIN run_tools USING (run_id, tool)
    WHERE executed IS NOT false
),
with_neighbours AS (
    SELECT
        *,
        lag(failed, 1, false) OVER same_call AS is_repeat,
        lag(step_order) OVER same_call < step_order AS repeats_earlier_step,
        lag(failed, 1, false) OVER same_tool AND lag(step_order) OVER same_tool < step_order
            AS follows_error,
        max(step_order) FILTER (worked) OVER (PARTITION BY task, tool) AS last_good_step,
        max(call_order) FILTER (worked) OVER (PARTITION BY task, tool, arguments) AS last_good_call
    FROM executed_calls
    WINDOW
        same_tool AS (PARTITION BY task, tool ORDER BY call_order),
        same_call AS (PARTITION BY task, tool, arguments ORDER BY call_order)
)
SELECT
    task, run_id, step, tool, duration_s, failed, is_repeat,
    is_repeat OR follows_error AS is_retry,
    failed AND coalesce(last_good_step > step_order OR last_good_call > call_order, false)
        AS recovered,
    -- A retry by the agent's own code, within the step, took no model call.
    coalesce(follows_error OR (is_repeat AND repeats_earlier_step), false) AS took_a_step
FROM with_neighbours
