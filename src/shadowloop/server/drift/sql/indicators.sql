-- Returns each indicator, as `MetricSeries` describes it, with the sampled conversations that have
-- it.
WITH tools AS (
    SELECT sample_row, tool, count(*) AS calls, bool_or(failed) AS failed
    FROM stored.tool_calls
    JOIN sampled_runs USING (revision, run_id)
    GROUP BY ALL
),
outcomes AS (
    SELECT sample_row, bool_and(success) AS success FROM sampled_runs WHERE success IS NOT NULL GROUP BY ALL
),
labelled AS (
    SELECT sample_row, unnest(map_entries(labels::JSON::MAP(VARCHAR, VARCHAR))) AS label
    FROM sampled_runs
    WHERE labels <> '{}'
),
-- Shadows come in step by step, and a conversation has diverged less while some are missing.
shadowed AS (
    SELECT sample_row, candidate, definition, count(*) AS steps, max(started_at) AS last_at
    FROM stored.shadow_steps
    JOIN sampled_runs USING (run_id)
    GROUP BY ALL
),
fully_shadowed AS (
    SELECT sample_row, candidate, definition
    FROM shadowed
    JOIN (SELECT sample_row, sum(steps) AS all_steps FROM sampled_runs GROUP BY sample_row) USING (sample_row)
    WHERE steps >= all_steps
    -- An edited candidate starts again.
    QUALIFY definition = arg_max(definition, (last_at, definition)) OVER (PARTITION BY candidate)
),
pairs AS (
    SELECT sample_row, candidate, definition, bool_or(diverged) AS diverged
    FROM stored.comparisons
    JOIN sampled_runs ON sampled_runs.run_id
        = if(reference = 'human' AND definition IS NULL, candidate_run_id, reference_run_id)
    GROUP BY ALL
),
compared AS (
    FROM pairs WHERE definition IS NULL
    UNION ALL
    FROM pairs SEMI JOIN fully_shadowed USING (sample_row, candidate, definition)
),
indicators (sample_row, metric, subject, value) AS (
    SELECT sample_row, 'tools', tool, times::VARCHAR
    FROM tools, (VALUES (1), (3), (10)) AS levels (times)
    WHERE calls >= times
    UNION ALL SELECT sample_row, 'success', NULL, NULL FROM outcomes
    UNION ALL SELECT if(success, sample_row, NULL), 'success', NULL, 'true' FROM outcomes
    UNION ALL SELECT sample_row, 'success', NULL, 'false' FROM outcomes WHERE NOT success
    UNION ALL SELECT sample_row, 'replies', nullif(mark, 'replied'), NULL
        FROM (SELECT sample_row, unnest(marks) AS mark FROM sampled_runs)
        WHERE mark IN ('replied', 'refusal', 'empty')
    UNION ALL SELECT sample_row, 'errors', tool, 'tool' FROM tools WHERE failed
    UNION ALL SELECT sample_row, 'errors', NULL, 'run' FROM sampled_runs WHERE status = 'error'
    UNION ALL SELECT sample_row, 'errors', NULL, 'model' FROM sampled_steps WHERE failed
    UNION ALL SELECT sample_row, 'finish_reasons', unnest([finish_reason, NULL]), NULL
        FROM (SELECT DISTINCT sample_row, finish_reason FROM sampled_steps WHERE finish_reason <> '')
    UNION ALL SELECT sample_row, 'labels', label.key, label.value FROM labelled
    UNION ALL SELECT sample_row, 'divergence', candidate, NULL FROM compared
    UNION ALL SELECT if(diverged, sample_row, NULL), 'divergence', candidate, 'diverged' FROM compared
)
SELECT metric, subject, value, coalesce(list(sample_row) FILTER (sample_row IS NOT NULL), []) AS sample_rows
FROM (SELECT DISTINCT * FROM indicators)
GROUP BY ALL
-- A label such as a request's id would otherwise give as many indicators as conversations.
HAVING metric <> 'labels' OR count(*) >= 3
ORDER BY metric, subject, value
