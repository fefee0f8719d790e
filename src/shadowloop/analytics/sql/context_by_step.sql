-- Steps are counted through the whole conversation, since that is what a context grows over.
-- Shadow steps are left out: they start from the context of what they mirror.
WITH threads AS (
    SELECT
        run_id, scope.agent, scope.version, scope.source,
        sum(runs.steps) OVER (
            PARTITION BY scope.agent, scope.version,
                CASE WHEN parent_run_id IS NULL THEN coalesce(conversation_id, run_id) ELSE run_id END
            ORDER BY started_at, run_id
        ) - runs.steps AS earlier_steps
    FROM scope
    JOIN runs USING (run_id)
    WHERE NOT is_mirror
)
SELECT
    agent, version, source,
    (earlier_steps + step)::BIGINT AS step,
    count(*) AS steps,
    quantile_disc(context_tokens, 0.5) AS p50_tokens,
    quantile_disc(context_tokens, 0.95) AS p95_tokens,
    max(context_tokens) AS max_tokens,
    bool_or(tokens_estimated) AS estimated
FROM threads
JOIN steps USING (run_id)
WHERE context_tokens IS NOT NULL
GROUP BY ALL
ORDER BY agent, source, version, 4
