SELECT DISTINCT coalesce(version, 'unversioned') AS version FROM runs WHERE agent = $agent
