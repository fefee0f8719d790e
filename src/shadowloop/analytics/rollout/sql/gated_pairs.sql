-- The gate's pairs that diverged, in the form from which the report finds patterns.
CREATE TEMP VIEW pairs AS
SELECT
    comparisons.* REPLACE (
        coalesce(reference, 'unversioned') AS reference,
        coalesce(candidate, 'unversioned') AS candidate
    ),
    'gated' AS unit
FROM stored.comparisons
SEMI JOIN (FROM paired WHERE kind <> 'same' AND NOT (is_control AND failed)) AS gated
    ON gated.candidate_run_id = comparisons.candidate_run_id
    AND gated.reference_run_id = comparisons.reference_run_id
    AND gated.step IS NOT DISTINCT FROM comparisons.step
