-- Creates `every_pair`: the comparisons, each with its `unit`. That is what a pair compares: a
-- step, a mirrored run, a trial, or the shadows of a whole trial beside an operator's decision.
-- Rates of different units are never mixed.
CREATE TEMP VIEW every_pair AS
SELECT
    * REPLACE (
        coalesce(reference, 'unversioned') AS reference,
        coalesce(candidate, 'unversioned') AS candidate,
        -- A control that failed says nothing about noise, and counting it would raise the floor.
        diverged AND NOT (
            kind = 'failed' AND coalesce(reference, 'unversioned') = coalesce(candidate, 'unversioned')
        ) AS diverged,
        -- An operator's list of actions has no steps to part at, and no path.
        if(one_is_a_list, NULL, parts_at_step) AS parts_at_step,
        if(one_is_a_list, NULL, same_path) AS same_path
    ),
    CASE
        WHEN mode = 'step' THEN 'step'
        WHEN definition IS NULL THEN 'trial'
        WHEN mirrored_run_id = reference_run_id THEN 'run'
        ELSE 'shadowed trial'
    END AS unit
FROM stored.comparisons;

-- Creates `pairs`: those that the report covers. An operator may decide days later, so a pair is as
-- old as the agent's run.
CREATE TEMP VIEW pairs AS
FROM every_pair
SEMI JOIN scope
    ON scope.run_id = if(operators_side = 'candidate', reference_run_id, candidate_run_id)
-- The trials of a version that a deploy has replaced are not those of a candidate.
ANTI JOIN (SELECT agent, unnest(retired_versions) AS version FROM stored.agents) AS retired
    ON retired.agent = every_pair.agent
    AND coalesce(retired.version, 'unversioned') = if(unit = 'trial' AND operators_side IS NULL, candidate, NULL)
