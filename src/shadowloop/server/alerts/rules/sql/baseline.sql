-- Each agent's past week: its conversations, its slow runs' duration, and what was found in them.
WITH past AS MATERIALIZED (
    SELECT
        run_id, agent, digest(conversation_key) AS conversation, duration_s,
        epoch(active_at) AS ended_s
    FROM stored.runs
    WHERE active_at >= to_timestamp($since_s) AND active_at < to_timestamp($until_s)
      AND ended_at IS NOT NULL AND source = 'live' AND run_id <> trace_id
),
totals AS (
    SELECT
        agent,
        count(DISTINCT conversation) AS conversations,
        min(ended_s) AS first_s,
        -- Slowness must not become usual while it lasts, so the last day is left out if it can be.
        CASE
            WHEN count(duration_s) FILTER (ended_s < $until_s - 86400) >= $min_runs
            THEN quantile_cont(duration_s, 0.95) FILTER (ended_s < $until_s - 86400)
            WHEN count(duration_s) >= $min_runs THEN quantile_cont(duration_s, 0.95)
        END AS p95_s
    FROM past
    GROUP BY agent
),
rule_totals AS (
    SELECT agent, rule, is_assertion, count(DISTINCT conversation) AS conversations, min(ended_s) AS first_s
    FROM past
    JOIN stored.findings USING (run_id)
    WHERE is_assertion OR (list_contains($trip_rules, rule) AND NOT is_warning)
    GROUP BY ALL
)
SELECT
    totals.*,
    (
        SELECT list(struct_pack(rule, is_assertion, conversations, first_s) ORDER BY rule, is_assertion)
        FROM rule_totals
        WHERE rule_totals.agent = totals.agent
    ) AS findings
FROM totals
