-- Each agent's newest live runs, and its newest unfinished ones. A transcript is no live traffic.
WITH newest AS MATERIALIZED (
    SELECT
        revision, run_id, agent, conversation_key AS conversation,
        started_at, ended_at, received_at, active_at, duration_s, steps, complete,
        version, marks, reply_length, sender
    FROM stored.runs
    WHERE received_at >= to_timestamp($since_s) AND source = 'live' AND run_id <> trace_id
      AND coalesce(active_at, started_at) >= to_timestamp($since_s)
      AND (received_at >= to_timestamp($busy_since_s) OR NOT list_contains($busy_agents, agent))
    QUALIFY row_number() OVER (
        PARTITION BY agent, complete ORDER BY coalesce(active_at, started_at) DESC, ended_at DESC, run_id
    ) <= $max_runs
),
unfinished AS (
    SELECT run_id, exact_sum(duration_s) AS so_far_s
    FROM stored.steps
    SEMI JOIN (FROM newest WHERE ended_at IS NULL) USING (revision, run_id)
    GROUP BY run_id
),
run_findings AS (
    SELECT
        run_id,
        list({'rule': rule, 'step': step, 'is_assertion': is_assertion} ORDER BY step, rule) AS findings
    FROM stored.findings
    SEMI JOIN newest USING (run_id)
    WHERE is_assertion OR (list_contains($trip_rules, rule) AND NOT is_warning)
    GROUP BY run_id
)
SELECT
    agent, run_id, conversation, steps, complete, duration_s, findings, version, marks, reply_length,
    ended_at IS NOT NULL AS has_ended,
    sender IS NOT NULL OR epoch(received_at) - epoch(coalesce(ended_at, started_at)) < $max_delay_s AS is_live,
    epoch(started_at) AS started_s,
    epoch(received_at) AS received_s,
    coalesce(
        epoch(active_at), least(epoch(started_at), epoch(received_at) + 60) + coalesce(so_far_s, 0)
    ) AS active_s
FROM newest
LEFT JOIN unfinished USING (run_id)
LEFT JOIN run_findings USING (run_id)
ORDER BY agent, active_s DESC, ended_at DESC, run_id
