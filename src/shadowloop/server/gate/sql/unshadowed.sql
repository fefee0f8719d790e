-- Returns the reference's recent conversations that the candidate has not begun, and may still get.
SELECT conversation_key, labels, epoch(began_at) AS began_s, epoch(active_at) AS active_s
FROM stored.conversations
WHERE agent = $agent
  AND coalesce(version, 'unversioned') = $reference
  AND source IN ('live', 'human')
  AND steps > 0
  AND epoch(active_at) > $since_s
  AND trial_id NOT IN (
      SELECT trial_id
      FROM stored.pair_summaries
      WHERE agent = $agent AND candidate = $candidate AND definition = $definition
  )
