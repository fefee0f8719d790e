-- Adding floats rounds, so `sum` and `avg` of them depend on the order of the rows and on the
-- number of threads. These add whole numbers and whole trillionths, which is exact.
CREATE TEMP MACRO exact_sum(x) AS
    (sum(trunc(x)) * 1e12 + coalesce(sum(try_cast((x - trunc(x)) * 1e12 AS BIGINT)), 0)) / 1e12;

CREATE TEMP MACRO exact_avg(x) AS exact_sum(x) / count(x);

-- 64 bits that stand for a value, or for a tuple of them. `hash` alone will not do: it often gives
-- one number for texts that differ only in every eighth byte, as numbered ids do.
CREATE TEMP MACRO digest(x) AS hash(md5_number(x::TEXT));

-- What all spellings of a name share, as `name_key` in rules/comparison/arguments.py.
CREATE TEMP MACRO name_key(name) AS
    coalesce(nullif(regexp_replace(lower(name), '[^\pL\pN]', '', 'g'), ''), name);
