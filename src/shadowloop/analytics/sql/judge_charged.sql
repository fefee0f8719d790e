-- What other workers, past or present, have spent on this agent's judge in one day.
SELECT coalesce(sum(charged_usd), 0) AS usd
FROM stored.judge_charges
WHERE agent = $agent AND day = $day AND worker <> $worker
