-- Returns a run's steps in order.
SELECT
    step, turn, model, node, duration_s, model_s, context_tokens, tokens_estimated, window_tokens,
    output_tokens, cost_usd, finish_reason, left(error, 1000) AS error
FROM stored.steps
WHERE revision = $revision AND run_id = $run_id
ORDER BY step
