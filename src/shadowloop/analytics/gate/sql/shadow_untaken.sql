-- Runs that the candidate may yet be given: those since its first, that are recent or belong to a
-- conversation which it has begun.
SELECT
    run_id, unit, labels, active_s,
    unit IN (SELECT unit FROM recorded WHERE is_taken) AS is_begun
FROM recorded
WHERE can_be_mirrored
  AND NOT is_taken
  AND active_s >= (SELECT min(active_s) FROM recorded WHERE is_taken)
  AND (is_begun OR active_s > $since_s)
