-- Returns the questions that the judge has not been asked, or that are to be retried.
SELECT
    questions.revision, question_id, kind, candidate, questions.definition, questions.run_id,
    reference_run_id, step, subject, reference_text, candidate_text,
    runs.trace_id, reference_runs.trace_id AS reference_trace_id,
    result IS NOT NULL AS all_tried,
    epoch_us(coalesce(runs.started_at, runs.received_at)) AS started_us,
    epoch_us(runs.active_at) AS ended_us
FROM stored.judge_questions AS questions
JOIN stored.runs AS runs USING (run_id)
JOIN stored.runs AS reference_runs ON reference_runs.run_id = reference_run_id
WHERE questions.revision > $after_revision
  AND questions.agent = $agent
  AND (result IS NULL OR list_contains($unsettled, result))
  AND ($ended_after_us IS NULL OR epoch_us(runs.active_at) >= $ended_after_us)
ORDER BY started_us, questions.run_id, step, question_id
