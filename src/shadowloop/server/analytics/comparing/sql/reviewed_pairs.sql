-- Returns the pairs in which these runs are the candidate, in the order of the conversation.
SELECT
    reference_run_id, candidate_run_id, step, coalesce(reference, 'unversioned') AS reference,
    kind, can_be_reviewed, digest, trace_id, conversation_id
FROM stored.comparisons
JOIN stored.runs ON run_id = candidate_run_id
WHERE candidate_run_id IN (SELECT unnest($run_ids))
ORDER BY list_position($run_ids, candidate_run_id), step
