SELECT hex(pattern) AS pattern, unnest(shape) FROM shapes
