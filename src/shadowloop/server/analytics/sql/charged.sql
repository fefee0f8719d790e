-- Returns what other workers, past or present, have spent of this candidate's budget in one day.
SELECT coalesce(sum(charged_usd), 0) AS usd
FROM stored.charges
WHERE agent = $agent AND candidate = $candidate AND day = $day AND worker <> $worker
