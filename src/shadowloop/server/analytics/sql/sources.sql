SELECT service, scope, dialect, sum(spans)::BIGINT AS spans
FROM stored.sources
GROUP BY ALL
ORDER BY service, spans DESC, scope, dialect
