-- Returns how much ingestion refused, by reason.
SELECT reason, coalesce(kind, 'span') AS kind, sum(spans)::BIGINT AS spans
FROM stored.rejections
GROUP BY ALL
ORDER BY spans DESC, reason, kind
