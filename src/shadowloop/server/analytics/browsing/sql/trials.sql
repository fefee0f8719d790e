-- Returns one page of the trials that match the search, those that failed first.
SELECT *
FROM matching
ORDER BY
    list_position(['failed', 'passed', 'unfinished'], result),
    case_id NULLS LAST, candidate, condition, trial, run_id
LIMIT $limit OFFSET $offset;
