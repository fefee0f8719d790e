-- Creates `shapes`: the fields that describe each pattern of divergence.
CREATE TEMP VIEW shapes AS
WITH distinct_patterns AS (
    SELECT DISTINCT pattern, kind, changes, timing, reference_instead, candidate_instead, error
    FROM divergences
)
SELECT
    pattern,
    {
        kind: kind,
        changes: from_json(changes, '[{"tool": "TEXT", "change": "TEXT", "arguments": ["TEXT"]}]'),
        timing: timing,
        reference_instead: reference_instead,
        candidate_instead: candidate_instead,
        error: error
    } AS shape
FROM distinct_patterns
