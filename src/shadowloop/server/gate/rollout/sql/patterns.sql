-- Returns each pattern of divergence, with the fields that describe it.
SELECT hex(pattern) AS pattern, unnest(shape) FROM shapes
