-- The runs of the trial that this run belongs to, in order, or with $alone only the run itself.
-- A shadow's trial is that candidate's shadows of the mirrored run's trial.
WITH of_case AS (
    FROM stored.runs WHERE agent = $agent AND case_id = $case_id
),
placed AS (
    SELECT of_case.*, trial_id, position, if(mirrored_run_id IS NULL, NULL, version) AS candidate
    FROM of_case
    LEFT JOIN stored.trial_runs ON trial_runs.run_id = coalesce(mirrored_run_id, of_case.run_id)
)
SELECT
    member.revision, member.run_id, member.trace_id, member.mirrored_run_id, member.status,
    member.success, member.steps, member.cost_usd
FROM placed AS member
JOIN placed AS given ON given.run_id = $run_id
WHERE member.run_id = $run_id OR (
    NOT $alone
    AND member.trial_id = given.trial_id
    AND member.candidate IS NOT DISTINCT FROM given.candidate
    AND member.definition IS NOT DISTINCT FROM given.definition
)
ORDER BY member.position
