SELECT coalesce(any_value(reference), 'unversioned') AS reference
FROM stored.agents
WHERE agent = $agent
