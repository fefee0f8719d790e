-- Creates `planned`: every trial of a replay. One that never began has only its candidate and its
-- condition.
CREATE OR REPLACE TEMP TABLE planned AS
SELECT
    run_id, member.candidate, member.condition, kind, level, split, case_id, trial,
    CASE passed WHEN true THEN 'passed' WHEN false THEN 'failed' ELSE 'unfinished' END AS result,
    completed, outcome, faults, turns, duration_s, cost_usd,
    coalesce(
        from_json(failures, '[{"criterion": "VARCHAR", "detail": "VARCHAR", "turn": "BIGINT"}]'), []
    ) AS failures
FROM stored.replay_members AS member
LEFT JOIN stored.replay_trials USING (run_id)
WHERE replay_id = $replay_id;
