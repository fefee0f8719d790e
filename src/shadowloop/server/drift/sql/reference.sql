-- Returns the version to compare $version with: the reference, or the previous reference if
-- $version has become the reference.
WITH chosen AS (
    SELECT if(
        coalesce(reference, 'unversioned') = $version AND len(retired_versions) > 0,
        previous_reference,
        reference
    ) AS reference
    FROM stored.agents
    WHERE agent = $agent
)
SELECT coalesce(any_value(reference), 'unversioned') AS reference FROM chosen
