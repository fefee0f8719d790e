-- Each case's trials, ranked by how good a suite case each would make.
CREATE OR REPLACE TEMP TABLE ranked_trials AS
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
