-- Returns the rate of divergence by turn. That is a step's own turn, or in run mode the number of
-- turns that the reference took.
WITH depths (first_turn, last_turn, turns) AS (
    VALUES (0, 1, '1'), (2, 2, '2'), (3, 3, '3'), (4, 5, '4-5'), (6, 8, '6-8'), (9, 12, '9-12'),
        (13, 20, '13-20'), (21, 9223372036854775807, '21+')
),
counted AS (
    SELECT
        agent, reference, candidate, mode, unit, turn,
        count(*) AS pairs,
        count(*) FILTER (diverged) AS diverged
    FROM pairs
    GROUP BY ALL
),
rates AS (
    SELECT
        agent, reference, candidate, mode, unit, first_turn, turns,
        sum(pairs)::BIGINT AS pairs,
        sum(diverged)::BIGINT AS diverged
    FROM counted
    JOIN depths ON turn BETWEEN first_turn AND last_turn
    GROUP BY ALL
)
SELECT
    rates.* EXCLUDE (first_turn),
    rates.diverged / rates.pairs AS rate,
    control.diverged / control.pairs AS noise_floor
FROM rates
LEFT JOIN (FROM rates WHERE reference = candidate) AS control USING (agent, reference, mode, unit, turns)
ORDER BY agent, rates.first_turn, reference, rates.candidate, unit
