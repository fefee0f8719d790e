-- For each run's figure, its bucket: how many of the histogram's bounds lie below it.
WITH figures AS (
    UNPIVOT (
        SELECT agent, version, duration_s, steps::DOUBLE AS steps,
            peak_context_tokens::DOUBLE AS peak_context_tokens
        FROM scope
        WHERE source = 'live' AND complete
    ) ON duration_s, steps, peak_context_tokens INTO NAME figure VALUE amount
)
SELECT
    agent, version, figure,
    len([bound FOR bound IN bounds IF bound < amount]) AS bucket,
    count(*) AS runs,
    exact_sum(greatest(amount, 0)) AS total
FROM figures
JOIN histograms USING (figure)
GROUP BY ALL
ORDER BY ALL
