SELECT kind, same_path, reply_differs, md5(missed || extra) AS difference, trace_id, conversation_id
FROM stored.comparisons
JOIN stored.runs ON run_id = candidate_run_id
WHERE reference_run_id = $reference_run_id
  AND candidate_run_id = $candidate_run_id
  AND step IS NOT DISTINCT FROM $step
