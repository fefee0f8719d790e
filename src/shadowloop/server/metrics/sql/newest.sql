-- When the newest run arrived.
SELECT coalesce(max(epoch_us(received_at)), 0) AS received_us FROM runs
