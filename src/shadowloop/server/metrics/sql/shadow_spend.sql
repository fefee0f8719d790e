-- A charge has no run's id, but it is written under the revision of its run.
WITH owners AS (
    SELECT DISTINCT revision, agent FROM scope
),
charges AS (
    SELECT revision, agent, candidate, charged_usd FROM stored.charges
    UNION ALL
    SELECT revision, agent, '(judge)', charged_usd FROM stored.judge_charges
)
SELECT coalesce(agents.name, $other) AS agent, candidate, exact_sum(charged_usd) AS usd
FROM charges
SEMI JOIN owners USING (revision)
LEFT JOIN (FROM admitted WHERE kind = 'agent') AS agents
    ON agents.name = left(charges.agent, $max_length)
GROUP BY ALL
