-- Returns operators' columns that match no argument of a tool, where one of its arguments has no
-- column.
WITH columns AS (
    SELECT trials.agent, unnest(trials.unmatched_columns) AS name
    FROM stored.conversations AS trials
    SEMI JOIN scope ON scope.run_id = trials.trial_id
    WHERE trials.source = 'human'
)
SELECT agent, list(DISTINCT name ORDER BY name) AS names FROM columns GROUP BY agent ORDER BY agent
