-- Returns the runs that the judge of assertions has not been asked about, or that are to be
-- retried.
SELECT
    judged.revision, run_id, trace_id, conversation_key, labels,
    result IS NOT NULL AS all_tried,
    epoch_us(coalesce(started_at, received_at)) AS started_us,
    epoch_us(active_at) AS ended_us
FROM stored.judged_runs AS judged
JOIN stored.runs AS runs USING (run_id)
WHERE judged.revision > $after_revision
  AND agent = $agent
  AND (result IS NULL OR list_contains($unsettled, result))
  AND ($ended_after_us IS NULL OR epoch_us(active_at) >= $ended_after_us)
ORDER BY started_us, run_id
