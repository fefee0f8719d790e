-- The first and the last time that a trace was received, in each stretch of $stretch_s seconds.
SELECT unnest([min(epoch(received_at)), max(epoch(received_at))]) AS at_s
FROM stored.traces
GROUP BY floor(epoch(received_at) / $stretch_s)
ORDER BY at_s
