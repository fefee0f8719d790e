-- Creates `matching`: the runs that pass a search's filters, with the key to sort them by.
CREATE TEMP TABLE matching AS
SELECT
    revision,
    run_id,
    seen_at,
    CASE $sort
        WHEN 'oldest' THEN -epoch(seen_at)
        WHEN 'duration' THEN duration_s
        WHEN 'steps' THEN steps
        WHEN 'cost' THEN cost_usd
        WHEN 'context' THEN peak_context_tokens
    END AS sort_key
FROM listed_runs
WHERE ($agent IS NULL OR agent = $agent)
  AND ($version IS NULL OR version = $version)
  AND ($source IS NULL OR source = $source)
  AND ($mode IS NULL OR mode = $mode)
  AND ($status IS NULL OR status = $status OR ($status = 'incomplete' AND NOT complete))
  AND ($success IS NULL OR success = $success)
  AND ($case IS NULL OR case_id = $case)
  AND ($conversation IS NULL OR conversation_id = $conversation)
  AND ($labels IS NULL OR json_contains(labels, $labels))
  AND ($since IS NULL OR seen_at >= $since)
  AND ($until IS NULL OR seen_at < $until)
  AND ($min_steps IS NULL OR steps >= $min_steps)
  AND ($max_steps IS NULL OR steps <= $max_steps)
  AND ($min_duration_s IS NULL OR duration_s >= $min_duration_s)
  AND ($tool IS NULL OR run_id IN (SELECT run_id FROM stored.tool_calls WHERE tool = $tool))
  AND ($model IS NULL OR run_id IN (SELECT run_id FROM stored.steps WHERE model = $model))
  AND (
      ($rule IS NULL AND $flagged IS NULL)
      OR run_id IN (
          SELECT run_id
          FROM listed_findings
          WHERE ($rule IS NULL OR rule = $rule) AND ($flagged IS NULL OR kind = $flagged)
      )
  )
