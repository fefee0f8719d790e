SELECT
    ours.agent,
    theirs.version AS reference,
    ours.version AS candidate,
    if(pairs.reference = pairs.candidate, 'control', 'candidate') AS role,
    unit, kind,
    count(*) AS comparisons,
    if(kind = 'same', NULL, count(*) FILTER (diverged)) AS divergences
FROM every_pair AS pairs
JOIN scope AS ours ON ours.run_id = candidate_run_id
JOIN scope AS theirs ON theirs.run_id = reference_run_id
GROUP BY 1, 2, 3, 4, 5, 6
