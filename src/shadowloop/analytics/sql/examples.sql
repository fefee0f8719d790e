-- The worst first: an answer that differs in what it writes, then in the most writes. One example
-- is taken of each pattern of tools before a second of any.
WITH ranked AS (
    SELECT
        *,
        kind <> 'failed' AND differing_writes > 0 AS writes_differ,
        row_number() OVER (
            PARTITION BY agent, reference, candidate, mode, kind, differing_tools
            ORDER BY differing_writes DESC, candidate_run_id, step
        ) AS in_pattern
    FROM pairs
    WHERE diverged
),
worst AS (
    SELECT
        *,
        row_number() OVER (
            PARTITION BY agent, reference, candidate, mode
            ORDER BY in_pattern, writes_differ DESC, differing_writes DESC, candidate_run_id, step
        ) AS rank
    FROM ranked
    QUALIFY rank <= 5
)
SELECT
    worst.agent, reference, worst.candidate, worst.mode, rank, case_id, worst.step, turn, kind,
    missed, extra, shadow_steps.reply, shadow_steps.reason AS error,
    reference_run_id, candidate_run_id
FROM worst
LEFT JOIN shadow_steps ON shadow_steps.run_id = reference_run_id
    AND shadow_steps.step = worst.step
    AND shadow_steps.candidate = worst.candidate
    AND shadow_steps.definition = worst.definition
ORDER BY worst.agent, rank
