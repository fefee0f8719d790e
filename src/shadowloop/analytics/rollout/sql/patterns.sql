SELECT pattern, unnest(any_value(shape)) FROM shaped GROUP BY pattern
