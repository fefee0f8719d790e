-- Returns the write tools that the reference has used in any conversation.
SELECT DISTINCT unnest(write_tools) AS tool
FROM stored.conversations
WHERE agent = $agent AND coalesce(version, 'unversioned') = $reference
