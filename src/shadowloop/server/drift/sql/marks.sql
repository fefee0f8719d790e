-- Each mark, as `Series` describes it, with the chosen conversations that have it.
WITH tools AS (
    SELECT place, tool, count(*) AS calls, bool_or(failed) AS failed
    FROM stored.tool_calls
    JOIN chosen USING (revision, run_id)
    GROUP BY ALL
),
labelled AS (
    SELECT place, unnest(map_entries(labels::JSON::MAP(VARCHAR, VARCHAR))) AS label
    FROM chosen
    WHERE labels <> '{}'
),
-- Shadows come in step by step, and a conversation has diverged less while some are missing.
shadowed AS (
    SELECT place, candidate, definition, count(*) AS steps, max(started_at) AS last_at
    FROM stored.shadow_steps
    JOIN chosen USING (run_id)
    GROUP BY ALL
),
wholly_shadowed AS (
    SELECT place, candidate, definition
    FROM shadowed
    JOIN (SELECT place, sum(steps) AS all_steps FROM chosen GROUP BY place) USING (place)
    WHERE steps >= all_steps
    -- An edited candidate starts again.
    QUALIFY definition = arg_max(definition, (last_at, definition)) OVER (PARTITION BY candidate)
),
pairs AS (
    SELECT place, candidate, definition, bool_or(diverged) AS diverged
    FROM stored.comparisons
    JOIN chosen ON chosen.run_id
        = if(reference = 'human' AND definition IS NULL, candidate_run_id, reference_run_id)
    GROUP BY ALL
),
compared AS (
    FROM pairs WHERE definition IS NULL
    UNION ALL
    FROM pairs SEMI JOIN wholly_shadowed USING (place, candidate, definition)
),
marks (place, metric, subject, value) AS (
    SELECT place, 'tools', tool, times::VARCHAR
    FROM tools, (VALUES (1), (3), (10)) AS levels (times)
    WHERE calls >= times
    UNION ALL SELECT place, 'errors', tool, 'tool' FROM tools WHERE failed
    UNION ALL SELECT place, 'errors', NULL, 'run' FROM chosen WHERE status = 'error'
    UNION ALL SELECT place, 'errors', NULL, 'model' FROM chosen_steps WHERE failed
    UNION ALL SELECT place, 'finish_reasons', unnest([finish_reason, NULL]), NULL
        FROM (SELECT DISTINCT place, finish_reason FROM chosen_steps WHERE finish_reason <> '')
    UNION ALL SELECT place, 'labels', label.key, label.value FROM labelled
    UNION ALL SELECT place, 'divergence', candidate, NULL FROM compared
    UNION ALL SELECT if(diverged, place, NULL), 'divergence', candidate, 'diverged' FROM compared
)
SELECT metric, subject, value, coalesce(list(place) FILTER (place IS NOT NULL), []) AS places
FROM (SELECT DISTINCT * FROM marks)
GROUP BY ALL
-- A label such as a request's id would otherwise give as many marks as conversations.
HAVING metric <> 'labels' OR count(*) >= 3
ORDER BY metric, subject, value
