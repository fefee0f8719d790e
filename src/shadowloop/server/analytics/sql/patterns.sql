-- Returns the commonest patterns of each comparison, with the control's count of each.
WITH counted AS (
    SELECT
        agent, reference, candidate, mode, unit, pattern,
        count(DISTINCT digest(case_id)) AS cases,
        count(*) AS pairs,
        quantile_disc(parts_at_step, 0.5) AS parts_at_step
    FROM divergences
    GROUP BY ALL
),
pattern_cases AS (
    SELECT DISTINCT agent, reference, candidate, unit, pattern, case_id FROM divergences
),
first_cases AS (
    SELECT agent, reference, candidate, unit, pattern, unnest(min(case_id, 3)) AS case_id
    FROM pattern_cases
    GROUP BY agent, reference, candidate, unit, pattern
),
examples AS (
    SELECT agent, reference, candidate, unit, pattern, list(example ORDER BY example) AS examples
    FROM (
        SELECT
            agent, reference, candidate, unit, pattern,
            {
                case_id: case_id,
                reference_run_id: reference_run_id,
                candidate_run_id: candidate_run_id,
                step: step
            } AS example
        FROM divergences
        SEMI JOIN first_cases USING (agent, reference, candidate, unit, pattern, case_id)
        QUALIFY 1 = row_number() OVER (
            PARTITION BY agent, reference, candidate, unit, pattern, case_id
            ORDER BY candidate_run_id, step, reference_run_id
        )
    )
    GROUP BY ALL
),
control AS (
    FROM counted WHERE reference = candidate
)
SELECT
    agent, reference, counted.candidate, counted.mode, unit,
    row_number() OVER (
        PARTITION BY agent, reference, counted.candidate, unit
        ORDER BY counted.cases DESC, counted.pairs DESC, shape
    ) AS rank,
    unnest(shape),
    counted.cases, counted.pairs, counted.parts_at_step, examples,
    control.cases AS control_cases,
    control.pairs AS control_pairs
FROM counted
JOIN shapes USING (pattern)
JOIN examples USING (agent, reference, candidate, unit, pattern)
LEFT JOIN control USING (agent, reference, unit, pattern)
QUALIFY rank <= 50
ORDER BY agent, rank, reference, counted.candidate, unit
