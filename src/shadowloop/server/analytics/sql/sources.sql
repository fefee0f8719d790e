-- Returns how many spans came from each service and instrumentation scope, and in which dialect.
SELECT service, scope, dialect, sum(spans)::BIGINT AS spans
FROM stored.sources
GROUP BY ALL
ORDER BY service, spans DESC, scope, dialect
