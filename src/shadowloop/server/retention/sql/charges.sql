-- What the traces being removed count against today's budgets.
WITH every_charge AS (
    FROM stored.charges UNION ALL BY NAME FROM stored.judge_charges
)
SELECT agent, candidate, subject, worker, day, sum(charged_usd) AS charged_usd
FROM every_charge
SEMI JOIN removed_traces USING (revision)
WHERE day >= $today AND charged_usd > 0
GROUP BY ALL
