-- Returns how many trials a version has, and how many are unfinished. A run that never ends names
-- no case, so it is in no pair and must be counted here.
SELECT count(*) FILTER (NOT complete) AS unfinished, count(*) AS trials
FROM stored.conversations
WHERE agent = $agent AND coalesce(version, 'unversioned') = $version
