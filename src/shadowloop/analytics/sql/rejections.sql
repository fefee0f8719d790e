SELECT reason, sum(spans)::BIGINT AS spans
FROM stored.rejections
GROUP BY reason
ORDER BY spans DESC, reason
