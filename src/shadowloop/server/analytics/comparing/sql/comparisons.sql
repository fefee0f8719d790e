-- Returns the comparisons of two runs with their reviews: one row in run mode, and one for each
-- step in step mode. A review that has lapsed is left out.
SELECT
    pair.step, kind, missed, extra, parts_at_step, timing, same_path, reply_differs, judge_reason,
    reference_handoff, candidate_handoff,
    can_be_reviewed,
    verdict, note, reviewer
FROM stored.comparisons AS pair
LEFT JOIN stored.reviews AS review ON review.reference_run_id = pair.reference_run_id
    AND review.candidate_run_id = pair.candidate_run_id
    AND review.step IS NOT DISTINCT FROM pair.step
    AND review.difference = pair.digest
WHERE pair.reference_run_id = $reference AND pair.candidate_run_id = $candidate
ORDER BY pair.step
