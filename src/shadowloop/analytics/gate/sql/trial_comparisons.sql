-- The candidate's trials, and the control's of the same cases. Second trials of under a tenth of
-- those are strays: as a control, missing nearly everywhere, they would prevent any verdict.
CREATE TEMP TABLE trial_comparisons AS
WITH of_trials AS (
    SELECT
        * EXCLUDE (missed, extra, tools, differing_tools),
        CASE WHEN diverged OR NOT same_path THEN md5(missed || extra) END AS difference,
        coalesce(candidate, 'unversioned') = $reference AS is_control
    FROM comparisons
    WHERE agent = $agent
      AND mode = 'run'
      AND definition IS NULL
      AND coalesce(reference, 'unversioned') = $reference
      AND coalesce(candidate, 'unversioned') IN ($candidate, $reference)
),
of_own_cases AS (
    FROM of_trials SEMI JOIN (FROM of_trials WHERE NOT is_control) AS own USING (case_id)
)
FROM of_own_cases
WHERE NOT is_control OR (
    SELECT 10 * count(DISTINCT case_id) FILTER (is_control) >= count(DISTINCT case_id)
    FROM of_own_cases
)
