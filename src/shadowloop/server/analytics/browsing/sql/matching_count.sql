-- Returns how many runs match the search.
SELECT count(*) AS total FROM matching
