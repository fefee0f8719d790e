-- Returns how many trials match the search, and the values that its filters can take.
SELECT
    (SELECT count(*) FROM matching) AS total,
    coalesce(list(DISTINCT candidate ORDER BY candidate), []) AS candidates,
    coalesce(list(DISTINCT condition ORDER BY condition), []) AS conditions,
    list_sort(list_distinct(flatten(coalesce(
        list([failure.criterion FOR failure IN failures]), []
    )))) AS criteria
FROM planned;
