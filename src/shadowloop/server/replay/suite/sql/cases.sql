-- A row for each case that may be drawn, with the traits of its best trial.
CREATE OR REPLACE TEMP TABLE cases AS
WITH best_trials AS (
    SELECT *, min(received_at) OVER (PARTITION BY case_id) AS first_received_at
    FROM ranked_trials
    WHERE is_wanted
    QUALIFY row_number() OVER (PARTITION BY case_id ORDER BY rank) = 1
),
runs AS (
    SELECT run_id, trial_id, labels FROM member_runs SEMI JOIN best_trials USING (trial_id)
),
labels AS (
    SELECT trial_id, name, json_extract_string(labels, '$."' || name || '"') AS value
    FROM (SELECT *, unnest(json_keys(labels)) AS name FROM runs)
    WHERE NOT regexp_matches(name, '["\\]|^$')
),
traits AS (
    SELECT trial_id, 'turns: ' || CASE
        WHEN turns <= 1 THEN '1' WHEN turns <= 3 THEN '2-3' WHEN turns <= 7 THEN '4-7'
        WHEN turns <= 15 THEN '8-15' ELSE '16+'
    END AS trait
    FROM best_trials
    UNION
    SELECT trial_id, 'steps: ' || CASE
        WHEN steps <= 4 THEN '1-4' WHEN steps <= 9 THEN '5-9' WHEN steps <= 19 THEN '10-19'
        WHEN steps <= 39 THEN '20-39' ELSE '40+'
    END
    FROM best_trials
    UNION
    SELECT trial_id, 'outcome: ' || CASE
        WHEN failed THEN 'failed' WHEN success THEN 'succeeded' ELSE 'unknown'
    END
    FROM best_trials
    UNION
    SELECT trial_id, 'another trial failed'
    FROM best_trials
    WHERE NOT failed AND case_id IN (SELECT case_id FROM ranked_trials WHERE is_wanted AND failed)
    UNION
    SELECT trial_id, 'tool: ' || tool FROM stored.tool_calls JOIN runs USING (run_id)
    UNION
    SELECT trial_id, 'tool error: ' || tool
    FROM stored.tool_calls JOIN runs USING (run_id)
    WHERE failed
    UNION
    SELECT trial_id, 'finding: ' || rule FROM stored.findings JOIN runs USING (run_id)
    UNION
    -- A label with many values is an id, and does not describe a kind of traffic.
    SELECT trial_id, 'label: ' || name || '=' || value
    FROM labels
    WHERE name IN (SELECT name FROM labels GROUP BY name HAVING count(DISTINCT value) <= 20)
)
SELECT
    case_id,
    first_received_at > $until::TIMESTAMPTZ IS TRUE AS is_new,
    case_id IN (SELECT case_id FROM member_runs WHERE run_id IN (SELECT unnest($drawn::TEXT[])))
        AS is_drawn,
    md5($seed || ' draws ' || case_id) AS random_key,
    list(trait ORDER BY trait) FILTER (trait IS NOT NULL) AS traits
FROM best_trials
JOIN traits USING (trial_id)
GROUP BY case_id, first_received_at
