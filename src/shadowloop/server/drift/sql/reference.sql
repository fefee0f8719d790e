-- What to compare $version with: the reference, or the one before it if $version has become that.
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
