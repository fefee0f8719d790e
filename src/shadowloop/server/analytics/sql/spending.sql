-- Returns what each of an agent's budgets was charged on each day. A judge's budget has a subject
-- and no candidate.
WITH every_charge AS (
    FROM stored.charges UNION ALL BY NAME FROM stored.judge_charges
)
SELECT
    candidate, subject, day,
    sum(charged_usd) AS usd,
    coalesce(list(DISTINCT model) FILTER (model IS NOT NULL), []) AS models
FROM every_charge
WHERE agent = $agent AND charged_usd > 0
GROUP BY ALL
