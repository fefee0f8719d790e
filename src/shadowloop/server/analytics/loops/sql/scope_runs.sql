-- Creates `loop_runs`: the live runs, each with its task. A success label covers its run and the
-- unlabelled runs before it in the conversation. A sub-agent starts a new task each time it is
-- called.
CREATE TEMP TABLE loop_runs AS
WITH RECURSIVE errored AS (
    SELECT run_id, count(*) AS errored_steps FROM stored.steps WHERE error IS NOT NULL GROUP BY run_id
),
live AS NOT MATERIALIZED (
    SELECT
        *,
        -- A model call that failed reports no usage, and does not make the rest unknown.
        cost_usd IS NULL AND steps > coalesce(errored_steps, 0) AS is_unpriced
    FROM stored.runs
    LEFT JOIN errored USING (run_id)
    WHERE source = 'live'
),
children AS MATERIALIZED (
    SELECT parent_run_id, run_id, agent, cost_usd, is_unpriced FROM live WHERE parent_run_id IS NOT NULL
),
descendants(ancestor_id, run_id) AS (
    SELECT parent_run_id, run_id FROM children
    UNION
    SELECT ancestor_id, children.run_id
    FROM descendants
    JOIN children ON parent_run_id = descendants.run_id
),
descendant_costs AS (
    SELECT ancestor_id AS run_id, exact_sum(cost_usd) AS descendants_usd, bool_or(is_unpriced) AS descendants_unpriced
    FROM descendants
    JOIN children USING (run_id)
    WHERE ancestor_id <> descendants.run_id
    GROUP BY ancestor_id
),
-- An agent that calls itself is still at work on its caller's task.
self_called AS (
    SELECT children.run_id
    FROM children
    JOIN live AS caller ON caller.run_id = children.parent_run_id AND caller.agent = children.agent
),
in_context AS (
    SELECT *
    FROM live
    JOIN (SELECT run_id, digest(context_key) AS context FROM stored.trial_runs) USING (run_id)
    ANTI JOIN self_called USING (run_id)
    WHERE $agent IS NULL OR agent = $agent
)
SELECT
    digest((context, count(success) OVER earlier)) AS task,
    row_number() OVER earlier AS run_order,
    run_id, agent, version, labels, started_at, received_at, complete, status, success, steps,
    digest(case_id) AS case_digest,
    coalesce(cost_usd + descendants_usd, cost_usd, descendants_usd) AS total_cost_usd,
    is_unpriced OR descendants_unpriced IS true AS is_unpriced
FROM in_context
LEFT JOIN descendant_costs USING (run_id)
WINDOW earlier AS (
    PARTITION BY context ORDER BY started_at, received_at, run_id
    ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
)
