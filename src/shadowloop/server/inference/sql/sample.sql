-- Returns a bounded sample of an agent's recorded runs, with each conversation's runs in order.
-- First comes a conversation for each tool and for each tool's failure, so that rare ones are seen.
-- Then come the newest. Only the last conversation can be cut short, and it keeps its beginning.
WITH recorded AS (
    SELECT run_id, trace_id, conversation_key, steps, peak_context_tokens,
        coalesce(started_at, received_at) AS began_at
    FROM stored.runs
    WHERE agent = $agent AND source IN ('live', 'human')
),
examples AS (
    SELECT arg_max(conversation_key, (began_at, run_id)) AS conversation_key
    FROM recorded JOIN stored.tool_calls USING (run_id)
    GROUP BY tool, failed IS true
    ORDER BY count(*) DESC, conversation_key
    LIMIT $conversations // 2
),
chosen AS (
    SELECT conversation_key, max(began_at) AS last_at,
        conversation_key IN (FROM examples) AS is_example
    FROM recorded
    GROUP BY conversation_key
    ORDER BY is_example DESC, last_at DESC, conversation_key
    LIMIT $conversations
),
measured AS (
    SELECT run_id, trace_id, row_number() OVER in_order AS position,
        coalesce(sum(greatest(steps, 1)) OVER earlier, 0) AS earlier_steps,
        coalesce(sum(steps::DOUBLE * peak_context_tokens) OVER earlier, 0) AS earlier_tokens
    FROM recorded JOIN chosen USING (conversation_key)
    WINDOW in_order AS (ORDER BY is_example DESC, last_at DESC, conversation_key, began_at, run_id),
        earlier AS (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
)
SELECT run_id, trace_id
FROM measured
WHERE earlier_steps < $steps AND earlier_tokens < $tokens
ORDER BY position
