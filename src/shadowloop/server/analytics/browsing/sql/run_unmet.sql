SELECT
    failure ->> 'criterion' AS criterion,
    left(failure ->> 'detail', 1000) AS detail,
    (failure ->> 'turn')::INTEGER AS turn
FROM (SELECT unnest(failures::JSON[]) AS failure FROM stored.replay_trials WHERE run_id = $run_id)
LIMIT 100
