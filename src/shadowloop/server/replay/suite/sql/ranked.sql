-- Each case's trials, the one that makes the best case first.
CREATE OR REPLACE TEMP TABLE ranked AS
SELECT
    *,
    row_number() OVER (
        PARTITION BY case_id
        ORDER BY
            is_wanted DESC, steps = 0, failed, success IS NOT TRUE, source = 'human',
            version IS DISTINCT FROM (SELECT reference FROM stored.agents WHERE agent = $agent),
            trial, began_at, trial_id
    ) AS rank
FROM trials
