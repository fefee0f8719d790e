-- Each agent's past week: its conversations, its slow runs' duration, the length of its replies, and
-- what was found in them.
WITH live AS NOT MATERIALIZED (
    SELECT
        run_id, agent, version, digest(conversation_key) AS conversation, duration_s, reply_length,
        marks, active_at, epoch(active_at) AS ended_s
    FROM stored.runs
    WHERE active_at < to_timestamp($until_s)
      AND ended_at IS NOT NULL AND source = 'live' AND run_id <> trace_id
),
past AS NOT MATERIALIZED (
    FROM live WHERE active_at >= to_timestamp($since_s)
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
replies AS (
    SELECT agent, quantile_cont(reply_length, [0.25, 0.5, 0.75]) AS reply_quartiles
    FROM (
        SELECT agent, arg_max(reply_length, run_id) AS reply_length
        FROM past
        WHERE reply_length IS NOT NULL AND ended_s < $until_s - 86400
        GROUP BY agent, conversation
    )
    GROUP BY agent
    HAVING count(*) >= $min_runs
),
rule_totals AS (
    SELECT
        agent, rule, is_assertion,
        count(DISTINCT conversation) FILTER (ended_s >= $since_s) AS conversations,
        min(ended_s) FILTER (ended_s >= $since_s) AS first_s,
        min(ended_s) AS first_ever_s
    FROM live
    JOIN stored.findings USING (run_id)
    WHERE is_assertion OR (list_contains($trip_rules, rule) AND NOT is_warning)
    GROUP BY ALL
),
mark_totals AS (
    -- Every run gets the empty mark, which so counts all conversations.
    SELECT agent, version, mark, count(DISTINCT conversation) AS conversations, min(ended_s) AS first_s
    FROM (SELECT agent, version, conversation, ended_s, unnest(list_append(marks, '')) AS mark FROM past)
    GROUP BY ALL
),
version_totals AS (
    SELECT
        agent, version, max(conversations) AS conversations, min(first_s) AS first_s,
        list(mark ORDER BY mark) AS marks, list(conversations ORDER BY mark) AS counts
    FROM mark_totals
    GROUP BY ALL
)
SELECT
    totals.*,
    reply_quartiles,
    (
        SELECT list(
            struct_pack(rule, is_assertion, conversations, first_s, first_ever_s) ORDER BY rule, is_assertion
        )
        FROM rule_totals
        WHERE rule_totals.agent = totals.agent
    ) AS findings,
    (
        SELECT list(struct_pack(version, conversations, first_s, marks, counts) ORDER BY first_s)
        FROM version_totals
        WHERE version_totals.agent = totals.agent
    ) AS versions
FROM totals
LEFT JOIN replies USING (agent)
