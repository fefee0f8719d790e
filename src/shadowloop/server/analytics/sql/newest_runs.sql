-- Returns the newest recorded runs of each agent, which show how it is instrumented today.
SELECT agent, run_id, trace_id
FROM runs
WHERE source IN ('live', 'human')
QUALIFY row_number() OVER (
    PARTITION BY agent ORDER BY received_at DESC, started_at DESC, run_id
) <= $runs
ORDER BY agent, received_at DESC, run_id
