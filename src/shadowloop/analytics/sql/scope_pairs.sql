-- The comparisons that the report covers. A control that failed says nothing about noise, and
-- counting it would raise the floor under every candidate.
CREATE TEMP VIEW pairs AS
SELECT
    * REPLACE (
        coalesce(reference, 'unversioned') AS reference,
        coalesce(candidate, 'unversioned') AS candidate,
        diverged AND NOT (
            kind = 'failed'
            AND coalesce(reference, 'unversioned') = coalesce(candidate, 'unversioned')
        ) AS diverged
    )
FROM comparisons
SEMI JOIN scope ON comparisons.candidate_run_id = scope.run_id
