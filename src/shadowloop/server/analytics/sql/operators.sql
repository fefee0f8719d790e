-- Returns how often each version agrees with the operators.
SELECT
    agent, reference, candidate, mode, unit,
    min(version) AS version,
    count(DISTINCT case_id) AS cases,
    count(*) AS pairs,
    count(*) FILTER (kind = 'same') AS agreed,
    avg((kind = 'same')::INTEGER) AS agreement,
    avg((kind IN ('same', 'arguments', 'reply'))::INTEGER) AS agreement_on_tools
FROM operator_pairs
GROUP BY agent, reference, candidate, mode, unit
ORDER BY agent, mode, unit, reference, candidate
