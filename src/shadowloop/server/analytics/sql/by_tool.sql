-- Returns, for each tool, the pairs in which either side called it, and those in which its calls
-- differ.
WITH involved AS (
    SELECT agent, reference, candidate, mode, unit, diverged, differing_tools, unnest(tools) AS tool
    FROM pairs
),
rates AS (
    SELECT
        agent, reference, candidate, mode, unit, tool,
        count(*) AS pairs,
        count(*) FILTER (diverged AND list_contains(differing_tools, tool)) AS diverged
    FROM involved
    GROUP BY ALL
)
SELECT rates.*, rates.diverged / rates.pairs AS rate, control.diverged / control.pairs AS noise_floor
FROM rates
LEFT JOIN (FROM rates WHERE reference = candidate) AS control USING (agent, reference, mode, unit, tool)
ORDER BY agent, rates.diverged DESC, tool, reference, rates.candidate, unit
