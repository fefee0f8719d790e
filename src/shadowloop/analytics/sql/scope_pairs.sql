-- The comparisons that the report covers. `unit` is what one of them compares, and rates of
-- different units are never mixed: a step, a mirrored run, a trial, or the shadows of a whole
-- trial beside an operator's decision.
CREATE TEMP VIEW pairs AS
WITH described AS (
    SELECT
        comparisons.* REPLACE (
            coalesce(reference, 'unversioned') AS reference,
            coalesce(candidate, 'unversioned') AS candidate
        ),
        CASE
            WHEN comparisons.mode = 'step' THEN 'step'
            WHEN comparisons.definition IS NULL THEN 'trial'
            WHEN ours.mirrored_run_id = reference_run_id THEN 'run'
            ELSE 'shadowed trial'
        END AS unit,
        CASE
            WHEN theirs.source = 'human' AND ours.source <> 'human' THEN 'reference'
            WHEN ours.source = 'human' AND theirs.source <> 'human' THEN 'candidate'
        END AS operators_side,
        ours.mirrored_run_id,
        (ours.source = 'human' AND ours.steps = 0)
            OR (theirs.source = 'human' AND theirs.steps = 0) AS one_is_a_list
    FROM comparisons
    JOIN runs AS theirs ON theirs.run_id = reference_run_id
    JOIN runs AS ours ON ours.run_id = candidate_run_id
)
SELECT
    * EXCLUDE (one_is_a_list) REPLACE (
        -- A control that failed says nothing about noise, and counting it would raise the floor.
        diverged AND NOT (kind = 'failed' AND reference = candidate) AS diverged,
        -- An operator's list of actions has no steps to part at, and no path.
        if(one_is_a_list, NULL, parts_at_step) AS parts_at_step,
        if(one_is_a_list, NULL, same_path) AS same_path
    )
FROM described
-- An operator may decide days later, so a pair is as old as the agent's run.
SEMI JOIN scope
    ON scope.run_id = if(operators_side = 'candidate', reference_run_id, candidate_run_id)
