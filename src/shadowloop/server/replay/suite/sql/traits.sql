-- How many cases have each trait, the most common first.
SELECT
    trait,
    count(*) AS cases,
    count(*) FILTER (is_new AND NOT is_drawn) AS new,
    count(*) FILTER (is_drawn) AS drawn
FROM (SELECT is_new, is_drawn, unnest(traits) AS trait FROM cases)
GROUP BY trait
ORDER BY cases DESC, trait
