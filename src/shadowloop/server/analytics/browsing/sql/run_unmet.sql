-- Returns the criteria that a run failed, if it is a replay's trial.
WITH unmet AS (
    SELECT unnest(failures::JSON[]) AS failure FROM stored.replay_trials WHERE run_id = $run_id
)
SELECT
    failure ->> 'criterion' AS criterion,
    left(failure ->> 'detail', 1000) AS detail,
    (failure ->> 'turn')::INTEGER AS turn
FROM unmet
LIMIT 100
