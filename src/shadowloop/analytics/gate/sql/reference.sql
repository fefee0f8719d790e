SELECT coalesce(reference, 'unversioned') AS reference FROM stored.agents WHERE agent = $agent
