-- Each divergence belongs to one pattern: which tools differ and how, whatever the values.
CREATE TEMP VIEW shapes AS
WITH calls AS (
    -- `side` adds up to 0 over calls that both sides made.
    SELECT pair_id, side, call->>'tool' AS tool, call->'arguments' AS arguments
    FROM (
        SELECT pair_id, kind, -1 AS side, unnest(missed::JSON::JSON[]) AS call FROM divergences
        UNION ALL
        SELECT pair_id, kind, 1, unnest(extra::JSON::JSON[]) FROM divergences
    )
    WHERE kind <> 'failed'
),
argument_values AS (
    SELECT pair_id, tool, argument.key AS name, argument.value AS value, sum(side) AS surplus
    FROM (
        SELECT *, unnest(map_entries(try_cast(arguments AS MAP(TEXT, JSON)))) AS argument
        FROM calls
        WHERE json_type(arguments) = 'OBJECT'
    )
    GROUP BY ALL
),
differing_arguments AS (
    SELECT pair_id, tool, list_sort(list(DISTINCT name)) AS names
    FROM argument_values
    WHERE surplus <> 0
    GROUP BY ALL
),
tool_changes AS (
    SELECT
        pair_id, tool,
        CASE
            WHEN bool_and(surplus = 0) THEN 'moved'
            WHEN sum(surplus) = 0 THEN 'arguments'
            WHEN bool_and(surplus > 0) THEN 'extra'
            WHEN bool_and(surplus < 0) THEN 'missed'
            WHEN sum(surplus) > 0 THEN 'more'
            ELSE 'fewer'
        END AS change
    FROM (SELECT pair_id, tool, arguments, sum(side) AS surplus FROM calls GROUP BY ALL)
    GROUP BY pair_id, tool
),
pair_changes AS (
    SELECT
        pair_id,
        list_sort(list({
            tool: tool,
            change: change,
            arguments: if(change = 'arguments', coalesce(names, []), [])
        })) AS changes
    FROM tool_changes
    LEFT JOIN differing_arguments USING (pair_id, tool)
    GROUP BY pair_id
)
SELECT
    pair_id, agent, reference, candidate, mode, unit, case_id, step, parts_at_step,
    reference_run_id, candidate_run_id,
    {
        kind: kind,
        changes: coalesce(changes, []),
        timing: if(kind = 'failed', NULL, timing),
        reference_instead: CASE
            WHEN kind = 'failed' THEN NULL
            WHEN reference_handoff AND NOT candidate_handoff THEN 'handoff'
            WHEN kind = 'action' AND missed = '[]' THEN if(mode = 'step', 'reply', 'no write')
        END,
        candidate_instead: CASE
            WHEN kind = 'failed' THEN NULL
            WHEN candidate_handoff AND NOT reference_handoff THEN 'handoff'
            WHEN kind = 'action' AND extra = '[]' THEN if(mode = 'step', 'reply', 'no write')
        END,
        error: error
    } AS shape,
    row_number() OVER (
        PARTITION BY agent, reference, candidate, mode, unit, case_id, shape
        ORDER BY candidate_run_id, step, reference_run_id
    ) AS in_case
FROM divergences
LEFT JOIN pair_changes USING (pair_id)
