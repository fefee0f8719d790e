-- Creates `pairs` from the gate's conversations, with the columns that scope_divergences.sql needs.
-- `members` has the run that names each pair. A control that failed says nothing about noise.
CREATE TEMP TABLE pairs AS
SELECT
    comparisons.* REPLACE (
        coalesce(reference, 'unversioned') AS reference,
        coalesce(candidate, 'unversioned') AS candidate,
        diverged AND NOT (is_control AND kind = 'failed') AS diverged
    ),
    members.* EXCLUDE (run_id),
    'gated' AS unit
FROM stored.comparisons
JOIN members ON members.run_id = candidate_run_id
WHERE coalesce(reference, 'unversioned') = $reference
  AND (diverged OR len(limits) > 0 OR reference_writes + candidate_writes > 0 OR is_flagged)
