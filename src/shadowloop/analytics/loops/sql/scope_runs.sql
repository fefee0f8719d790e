-- Live runs, each with its task. A label speaks for its run and for the unlabelled runs before it
-- in the conversation. A sub-agent starts afresh each time that it is called.
CREATE TEMP TABLE loop_runs AS
WITH RECURSIVE live AS (
    FROM stored.runs WHERE source = 'live'
),
own AS (
    SELECT *
    FROM live
    WHERE ($agent IS NULL OR agent = $agent)
      -- An agent that calls itself is still at work on its caller's task.
      AND NOT EXISTS (
          FROM live AS caller WHERE caller.run_id = live.parent_run_id AND caller.agent = live.agent
      )
),
family(head_id, run_id) AS (
    SELECT run_id, run_id FROM own
    UNION
    SELECT head_id, live.run_id FROM family JOIN live ON live.parent_run_id = family.run_id
),
refused AS (
    SELECT run_id, count(*) AS refused_steps FROM stored.steps WHERE error IS NOT NULL GROUP BY run_id
),
bills AS (
    SELECT
        head_id AS run_id,
        exact_sum(cost_usd) AS family_cost_usd,
        -- A model call that failed reports no usage, and does not make the rest unknown.
        bool_or(cost_usd IS NULL AND steps > coalesce(refused_steps, 0)) AS is_unpriced
    FROM family
    JOIN live USING (run_id)
    LEFT JOIN refused USING (run_id)
    GROUP BY head_id
),
threads AS (
    SELECT
        *,
        CASE WHEN parent_run_id IS NULL THEN coalesce(conversation_id, run_id) ELSE run_id END
            AS thread,
        row_number() OVER (ORDER BY started_at, received_at, run_id) AS run_order
    FROM own
),
stretches AS (
    SELECT
        *,
        count(success) OVER (
            PARTITION BY agent, thread, trial ORDER BY run_order
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS earlier_labels
    FROM threads
)
SELECT
    min(run_order) OVER (PARTITION BY agent, thread, trial, earlier_labels) AS task,
    run_id, run_order, agent, version, coalesce(case_id, thread) AS case_id, labels, started_at,
    received_at, complete, status, success, steps, family_cost_usd, is_unpriced
FROM stretches
JOIN bills USING (run_id)
