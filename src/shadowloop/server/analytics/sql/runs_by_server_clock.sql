-- Creates `runs_by_server_clock`: the runs, with times corrected for the clock of their sender. A
-- delay only ever adds to a run's lag, so a sender's minimum lag within an hour is how far its
-- clock is behind. Unlike times of arrival, this keeps the spacing of runs that come in a backlog.
CREATE OR REPLACE TEMP VIEW runs_by_server_clock AS
WITH lags AS NOT MATERIALIZED (
    SELECT
        *,
        epoch_us(active_at) // 3600000000 AS arrival_hour,
        if(sender IS NULL, NULL, epoch_us(active_at) - epoch_us(coalesce(ended_at, started_at))) AS lag_us
    FROM stored.runs
),
clocks AS (
    SELECT sender, arrival_hour, greatest(min(lag_us), 0) AS behind_us
    FROM lags
    WHERE lag_us IS NOT NULL AND ended_at IS NOT NULL
    GROUP BY ALL
),
shifted AS (
    SELECT
        lags.*,
        -- A run cannot end after it arrived. Under a minute is the time that sending takes.
        least(coalesce(behind_us, 0), coalesce(lag_us, 0)) AS error_us,
        if(abs(error_us) < 60000000, 0, error_us) AS shift_us
    FROM lags
    LEFT JOIN clocks USING (sender, arrival_hour)
)
SELECT * EXCLUDE (arrival_hour, lag_us, error_us, shift_us) REPLACE (
    make_timestamptz(epoch_us(started_at) + shift_us) AS started_at,
    make_timestamptz(epoch_us(ended_at) + shift_us) AS ended_at
)
FROM shifted
