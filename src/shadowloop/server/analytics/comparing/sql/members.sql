-- Returns the runs of the trial that this run belongs to in order, or with $alone only the run. A
-- shadow's trial is that candidate's shadows of the mirrored run's trial.
WITH case_runs AS (
    FROM stored.runs WHERE agent = $agent AND case_id = $case_id
),
with_trial AS (
    SELECT case_runs.*, trial_id, position, if(mirrored_run_id IS NULL, NULL, version) AS candidate
    FROM case_runs
    LEFT JOIN stored.trial_runs ON trial_runs.run_id = coalesce(mirrored_run_id, case_runs.run_id)
)
SELECT
    member.revision, member.run_id, member.trace_id, member.mirrored_run_id, member.status,
    member.success, member.steps, member.cost_usd
FROM with_trial AS member
JOIN with_trial AS requested ON requested.run_id = $run_id
WHERE member.run_id = $run_id OR (
    NOT $alone
    AND member.trial_id = requested.trial_id
    AND member.candidate IS NOT DISTINCT FROM requested.candidate
    AND member.definition IS NOT DISTINCT FROM requested.definition
)
ORDER BY member.position
