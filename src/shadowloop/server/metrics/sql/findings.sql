-- A runaway may never end, so a trip counts at once. An assertion waits for the whole run.
SELECT
    finding.agent, version,
    coalesce(rules.name, $other) AS rule,
    nullif(count(DISTINCT run_id) FILTER (NOT is_assertion), 0) AS trips,
    nullif(count(DISTINCT run_id) FILTER (is_assertion AND complete), 0) AS assertion_failures
FROM scoped_findings AS finding
LEFT JOIN (FROM admitted WHERE kind = 'rule') AS rules
    ON rules.agent = finding.agent AND rules.name = left(finding.rule, $max_length)
WHERE source = 'live' AND (is_assertion OR NOT (is_warning OR is_side_effect))
GROUP BY ALL
