-- The worst first: an answer that differs in what it writes, then in the most writes. One example
-- is taken of each pattern of tools before a second of any.
WITH ranked AS (
    SELECT
        *,
        kind <> 'failed' AND differing_writes > 0 AS writes_differ,
        row_number() OVER (
            PARTITION BY agent, reference, candidate, mode, unit, kind, differing_tools
            ORDER BY differing_writes DESC, candidate_run_id, step, reference_run_id
        ) AS in_pattern
    FROM divergences
),
worst AS (
    SELECT
        *,
        row_number() OVER (
            PARTITION BY agent, reference, candidate, mode, unit
            ORDER BY in_pattern, writes_differ DESC, differing_writes DESC, candidate_run_id, step,
                reference_run_id
        ) AS rank
    FROM ranked
    QUALIFY rank <= 5
)
SELECT
    worst.agent, reference, worst.candidate, worst.mode, unit, rank, case_id, worst.step, turn, kind,
    missed, extra, error, timing, parts_at_step, reference_run_id, candidate_run_id,
    arg_min(shadow_steps.reply, shadow_steps.step) AS reply  -- in run mode, the first after they part
FROM worst
LEFT JOIN shadow_steps ON shadow_steps.run_id = reference_run_id
    AND shadow_steps.candidate = worst.candidate
    AND shadow_steps.definition = worst.definition
    AND if(unit = 'step', shadow_steps.step = worst.step, shadow_steps.step >= parts_at_step)
GROUP BY ALL
ORDER BY worst.agent, rank, reference, worst.candidate, unit
