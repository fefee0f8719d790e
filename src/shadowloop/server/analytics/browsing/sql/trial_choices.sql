SELECT
    (SELECT count(*) FROM matching) AS total,
    coalesce(list(DISTINCT candidate ORDER BY candidate), []) AS candidates,
    coalesce(list(DISTINCT condition ORDER BY condition), []) AS conditions,
    list_sort(list_distinct(flatten(coalesce(
        list([each.criterion FOR each IN failures]), []
    )))) AS criteria
FROM planned;
