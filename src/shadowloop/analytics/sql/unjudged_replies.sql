-- Shadows' replies that the judge has not been asked about, or whose result is to be tried again.
SELECT
    unjudged.revision, run_id, trace_id, candidate, unjudged.definition, question_id, step,
    reference_text, candidate_text,
    result IS NOT NULL AS all_tried,
    epoch_us(ended_at) AS ended_us
FROM stored.judge_questions AS unjudged
JOIN stored.runs AS runs USING (run_id)
WHERE unjudged.revision > $after_revision
  AND runs.agent = $agent AND kind = 'reply' AND unjudged.definition IS NOT NULL
  AND (result IS NULL OR list_contains($unsettled, result))
  AND ($ended_after_us IS NULL OR epoch_us(ended_at) >= $ended_after_us)
ORDER BY coalesce(started_at, received_at), run_id
