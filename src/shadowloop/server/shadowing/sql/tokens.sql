-- Returns the steps of some runs, and their mean size, for each model and node. $run_ids is JSON.
SELECT
    model, node,
    count(*) AS steps,
    coalesce(avg(context_tokens), 0)::BIGINT AS input_tokens,
    avg(coalesce(cached_tokens, 0))::BIGINT AS cached_tokens,
    avg(output_tokens)::BIGINT AS output_tokens
FROM stored.steps
WHERE run_id IN (SELECT unnest($run_ids::JSON::VARCHAR[]))
GROUP BY ALL
ORDER BY steps DESC, model, node
