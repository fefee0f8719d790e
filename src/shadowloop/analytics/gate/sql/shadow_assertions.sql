-- For each mirrored run, whether the candidate broke an assertion, and whether its baseline did.
-- That is the control where it answered just the same steps, or else the reference in those steps.
CREATE TEMP TABLE asserted AS
WITH own AS (
    SELECT mirrored_run_id AS run_id, rule FROM broken_assertions JOIN candidate_runs USING (run_id)
),
of_control AS (
    SELECT mirrored_run_id AS run_id
    FROM runs
    SEMI JOIN broken_assertions USING (run_id)
    WHERE agent = $agent AND version = $mirrored AND definition = $control_definition
),
-- Some rules need what only a live run has. They must not pay for those that the candidate breaks.
of_reference AS (
    SELECT run_id
    FROM broken_assertions AS broken
    SEMI JOIN (FROM taken_steps WHERE is_judged) AS judged
        ON judged.run_id = broken.run_id AND judged.step = coalesce(broken.step, 1)
    WHERE rule IN (SELECT rule FROM own)
)
SELECT
    run_id,
    run_id IN (SELECT run_id FROM own) AS broke_assertion,
    CASE
        WHEN control_falls_short OR control_goes_further THEN run_id IN (FROM of_reference)
        ELSE run_id IN (FROM of_control)
    END AS baseline_broke_assertion
FROM recorded
WHERE is_taken AND judged_steps > 0
