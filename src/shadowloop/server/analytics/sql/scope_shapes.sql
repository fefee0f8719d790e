-- What each pattern of divergence is.
CREATE TEMP VIEW shapes AS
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
FROM (
    SELECT DISTINCT pattern, kind, changes, timing, reference_instead, candidate_instead, error
    FROM divergences
)
