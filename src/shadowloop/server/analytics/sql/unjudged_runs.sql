-- Returns the runs and shadows that the judge of assertions has not been asked about, or that are
-- to be retried. A shadow has the times of the run that it mirrors. It is thus asked about beside
-- that run, and a budget buys whole comparisons.
SELECT
    judged.revision, runs.run_id, runs.version AS candidate, runs.definition,
    recorded.run_id AS recorded_run_id, recorded.trace_id, recorded.conversation_key,
    recorded.labels,
    result IS NOT NULL AS all_tried,
    epoch_us(coalesce(recorded.started_at, recorded.received_at)) AS started_us,
    epoch_us(recorded.active_at) AS ended_us
FROM stored.judged_runs AS judged
JOIN stored.runs AS runs USING (run_id)
JOIN stored.runs AS recorded ON recorded.run_id = coalesce(runs.mirrored_run_id, runs.run_id)
WHERE judged.revision > $after_revision
  AND runs.agent = $agent
  AND recorded.agent = $agent
  AND (result IS NULL OR list_contains($unsettled, result))
  AND ($ended_after_us IS NULL OR epoch_us(recorded.active_at) >= $ended_after_us)
ORDER BY started_us, recorded_run_id, runs.definition NULLS FIRST
