-- Returns the traces that hold the history that a provider kept for these responses and
-- conversations.
WITH RECURSIVE chain AS (
    SELECT previous_id, trace_id
    FROM stored.responses
    WHERE list_contains($responses, response_id) OR list_contains($conversations, conversation)
    UNION
    SELECT earlier.previous_id, earlier.trace_id
    FROM chain
    JOIN stored.responses AS earlier ON earlier.response_id = chain.previous_id
)
SELECT DISTINCT trace_id FROM chain
