-- The commonest patterns of each comparison, beside the control's count of them.
WITH counted AS (
    SELECT
        agent, reference, candidate, mode, unit, shape,
        count(*) FILTER (in_case = 1) AS cases,
        count(*) AS pairs,
        quantile_disc(parts_at_step, 0.5) AS parts_at_step,
        min({
            case_id: case_id,
            reference_run_id: reference_run_id,
            candidate_run_id: candidate_run_id,
            step: step
        }, 3) FILTER (in_case = 1) AS examples
    FROM shapes
    GROUP BY agent, reference, candidate, mode, unit, shape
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
    counted.cases, counted.pairs, counted.parts_at_step, counted.examples,
    control.cases AS control_cases,
    control.pairs AS control_pairs
FROM counted
LEFT JOIN control USING (agent, reference, unit, shape)
QUALIFY rank <= 50
ORDER BY agent, rank, reference, counted.candidate, unit
