-- Each agent's newest runs that have a success label, with the week's totals. A label can come days
-- after its run, so these are read apart from the newest runs.
WITH live AS NOT MATERIALIZED (
    FROM stored.runs
    WHERE active_at >= to_timestamp($since_s) AND source = 'live' AND run_id <> trace_id AND complete
),
placed AS MATERIALIZED (
    SELECT
        revision, run_id, agent, success, digest(conversation_key) AS conversation,
        row_number() OVER (PARTITION BY agent ORDER BY active_at DESC, ended_at DESC, run_id) AS position
    FROM live
    WHERE agent IN (SELECT agent FROM live WHERE NOT success)
),
totals AS (
    SELECT
        agent,
        count(*) AS all_runs,
        count(DISTINCT conversation) AS all_conversations,
        count(DISTINCT conversation) FILTER (success IS NOT NULL) AS conversations,
        count(DISTINCT conversation) FILTER (NOT success) AS failures
    FROM placed
    GROUP BY agent
),
newest AS (
    SELECT revision, run_id, position
    FROM placed
    WHERE success IS NOT NULL
    QUALIFY row_number() OVER (PARTITION BY agent ORDER BY position) <= $max_runs
)
SELECT
    totals.*, run_id, conversation_key AS conversation, version, success, marks, position,
    epoch(started_at) AS started_s,
    epoch(active_at) AS active_s,
    sender IS NOT NULL OR epoch(received_at) - epoch(active_at) < $max_delay_s AS is_live
FROM newest
JOIN live USING (revision, run_id)
JOIN totals USING (agent)
ORDER BY agent, position
