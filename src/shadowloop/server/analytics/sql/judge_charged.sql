-- Returns what other workers, past or present, have spent on one of this agent's judges in one day.
SELECT coalesce(sum(charged_usd), 0) AS usd
FROM stored.judge_charges
WHERE agent = $agent AND subject = $subject AND day = $day AND worker <> $worker
