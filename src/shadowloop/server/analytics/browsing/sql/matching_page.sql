WITH page AS (
    FROM matching ORDER BY weight DESC NULLS LAST, seen_at DESC, run_id LIMIT $limit OFFSET $offset
)
SELECT listed.*
FROM listed
JOIN page USING (revision, run_id)
ORDER BY weight DESC NULLS LAST, page.seen_at DESC, run_id
