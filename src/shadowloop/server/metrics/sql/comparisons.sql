-- The comparisons of each candidate and control with the reference, and how many diverged.
SELECT
    candidate_run.agent,
    reference_run.version AS reference,
    candidate_run.version AS candidate,
    if(pairs.reference = pairs.candidate, 'control', 'candidate') AS role,
    unit, kind,
    count(*) AS comparisons,
    if(kind = 'same', NULL, count(*) FILTER (diverged)) AS divergences
FROM every_pair AS pairs
JOIN scope AS candidate_run ON candidate_run.run_id = candidate_run_id
JOIN scope AS reference_run ON reference_run.run_id = reference_run_id
GROUP BY 1, 2, 3, 4, 5, 6
