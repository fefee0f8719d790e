-- Creates `matching`: the planned trials that pass a search's filters.
CREATE OR REPLACE TEMP TABLE matching AS
WITH with_matching_turn AS (
    SELECT run_id
    FROM stored.replay_turns
    WHERE turn BETWEEN coalesce($min_turn, turn) AND coalesce($max_turn, turn)
)
SELECT *
FROM planned
WHERE ($candidate IS NULL OR candidate = $candidate)
    AND ($condition IS NULL OR condition = $condition)
    AND (len($kind::VARCHAR[]) = 0 OR list_contains($kind::VARCHAR[], kind))
    AND ($level IS NULL OR level = $level)
    AND ($split IS NULL OR split = $split)
    AND ($case IS NULL OR case_id = $case)
    AND ($result IS NULL OR result = $result)
    AND ($outcome IS NULL OR outcome = $outcome)
    AND ($faulted IS NULL OR (faults > 0) = $faulted)
    AND ($criterion IS NULL OR list_contains([failure.criterion FOR failure IN failures], $criterion))
    AND (coalesce($min_turn, $max_turn) IS NULL OR run_id IN (FROM with_matching_turn));
