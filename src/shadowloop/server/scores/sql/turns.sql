-- Returns the graded turns of a replay's trials: the run, and then the fields of `ScoredTurn`.
SELECT run_id, turn, steps_before, is_probe, correct, duration_s
FROM stored.replay_turns
SEMI JOIN (FROM stored.replay_members WHERE replay_id = $replay_id) USING (run_id)
WHERE correct IS NOT NULL
ORDER BY run_id, turn
