-- Each agent's newest runs that have a success label, with the week's totals. A label can come days
-- after its run, so these are read apart from the newest runs.
WITH live AS NOT MATERIALIZED (
    FROM stored.runs
    WHERE active_at >= to_timestamp($since_s) AND source = 'live' AND run_id <> trace_id AND complete
),
outcomes AS (
    SELECT
        revision, run_id, agent, success, digest(conversation_key) AS conversation,
        max((active_at, ended_at)) OVER (PARTITION BY agent, conversation) AS last_at
    FROM live
    WHERE agent IN (SELECT agent FROM live WHERE NOT success)
),
placed AS MATERIALIZED (
    SELECT *, dense_rank() OVER (PARTITION BY agent ORDER BY last_at DESC, conversation) AS position
    FROM outcomes
),
complaints AS (
    SELECT agent, epoch(max(given_at)) AS complained_s
    FROM stored.feedback
    WHERE NOT success AND NOT is_replaced AND len(run_ids) > 0
    GROUP BY agent
),
totals AS (
    SELECT
        agent,
        count(DISTINCT conversation) FILTER (success IS NOT NULL) AS conversations,
        count(DISTINCT conversation) FILTER (NOT success) AS failures,
        max(position) AS all_conversations,
        coalesce(max(complained_s), 0) AS complained_s
    FROM placed
    LEFT JOIN complaints USING (agent)
    GROUP BY agent
),
newest AS (
    SELECT revision, run_id, position
    FROM placed
    WHERE success IS NOT NULL
    QUALIFY row_number() OVER (PARTITION BY agent ORDER BY position, run_id) <= $max_runs
)
SELECT
    totals.*, run_id, conversation_key AS conversation, version, success, marks, position,
    epoch(started_at) AS started_s,
    epoch(active_at) AS active_s,
    sender IS NOT NULL OR epoch(received_at) - epoch(active_at) < $max_delay_s AS is_live
FROM newest
JOIN live USING (revision, run_id)
JOIN totals USING (agent)
ORDER BY agent, position, active_s DESC, run_id
