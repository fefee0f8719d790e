-- Returns a run's tool calls in steps $first to $last, at most $max_calls of each step. Calls made
-- before the first step go with the page that begins the run.
SELECT
    step, position, tool, arguments, result, failed, executed, effect, answer, fault, duration_s,
    count(*) OVER (PARTITION BY step) AS calls_in_step
FROM stored.tool_calls
WHERE revision = $revision AND run_id = $run_id AND coalesce(step, 1) BETWEEN $first AND $last
QUALIFY row_number() OVER (PARTITION BY step ORDER BY position) <= $max_calls
ORDER BY position
