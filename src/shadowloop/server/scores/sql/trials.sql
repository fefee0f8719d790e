-- Returns a replay's finished trials, with the fields of `ScoredTrial`.
WITH members AS (
    SELECT run_id FROM stored.replay_members WHERE replay_id = $replay_id
),
leaks AS (
    SELECT run_id, count(*) AS crosstalk FROM stored.findings WHERE rule = 'crosstalk' GROUP BY run_id
)
SELECT
    run_id, candidate, case_id, passed, completed, split, kind, condition, level, outcome, failures,
    improvised_reads, coalesce(crosstalk, 0) AS crosstalk, cost_usd
FROM stored.replay_trials
SEMI JOIN members USING (run_id)
LEFT JOIN leaks USING (run_id)
WHERE finished
ORDER BY candidate, condition, case_id, trial, run_id
