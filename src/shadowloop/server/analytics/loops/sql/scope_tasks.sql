-- Creates `loop_tasks`: a row for each task whose last run lies in the period. `failed` is true if
-- it is known to have failed. `success` is NULL where counting the task would bias a rate.
CREATE TEMP TABLE loop_tasks AS
WITH tasks AS (
    SELECT
        task,
        any_value(agent) AS agent,
        arg_max(version, run_order) AS version,
        arg_max(case_digest, run_order) AS case_digest,
        arg_max(run_id, run_order) AS last_run_id,
        arg_max(json_extract_string(labels, $label_pointer::TEXT), run_order) AS label_value,
        count(*) AS runs,
        sum(steps)::BIGINT AS steps,
        max(started_at) AS last_started_at,
        bool_or(success) AS label,
        coalesce(bool_or(status IN ('error', 'tripped')), false) AS errored_or_tripped,
        arg_max_null(status, run_order) AS last_status,
        bool_and(complete) AS complete,
        CASE WHEN NOT bool_or(is_unpriced) THEN exact_sum(total_cost_usd) END AS cost_usd
    FROM loop_runs
    GROUP BY task
    HAVING $since_us IS NULL OR epoch_us(max(coalesce(started_at, received_at))) >= $since_us
),
depths AS (
    SELECT
        task,
        max(turn) AS turns,
        max(context_tokens / window_tokens) AS window_share,
        max(if(tokens_estimated, context_tokens / window_tokens, NULL)) = window_share
            AS share_estimated
    FROM loop_runs
    JOIN stored.steps USING (run_id)
    GROUP BY task
),
model_uses AS (
    SELECT task, model, count(*) AS uses
    FROM loop_runs
    JOIN stored.steps USING (run_id)
    WHERE $by = 'model' AND model IS NOT NULL
    GROUP BY task, model
),
models AS (
    SELECT task, first(model ORDER BY uses DESC, model) AS model FROM model_uses GROUP BY task
),
labelled AS (
    SELECT DISTINCT agent, version FROM tasks WHERE label IS NOT NULL
),
with_label_flags AS (
    SELECT
        *,
        agent IN (SELECT agent FROM labelled) AS agent_is_labelled,
        digest((agent, version)) IN (SELECT digest((agent, version)) FROM labelled)
            AS version_is_labelled
    FROM tasks
)
SELECT
    task, agent, case_digest, last_run_id, runs, steps, turns, window_share, share_estimated, cost_usd,
    last_started_at, label,
    CASE $by WHEN 'version' THEN version WHEN 'model' THEN model ELSE label_value END AS name,
    coalesce(NOT label, errored_or_tripped) AS failed,
    coalesce(last_status = 'error' AND label IS NOT true, false) AS crashed,
    CASE
        WHEN label IS NOT NULL THEN label
        -- Among labelled versions, one with no label would show nothing but its errors.
        WHEN agent_is_labelled AND NOT version_is_labelled THEN NULL
        WHEN errored_or_tripped THEN false
        WHEN NOT agent_is_labelled AND complete AND last_status = 'ok' THEN true
    END AS success
FROM with_label_flags
LEFT JOIN depths USING (task)
LEFT JOIN models USING (task)
