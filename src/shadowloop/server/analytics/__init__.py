"""Read-only queries on the derived tables.

`queries` runs the files in each package's `sql/` folder, `user_sql` runs a user's own query, and
`cache` avoids repeating slow ones. `browsing` lists agents, runs and trials, `comparing` sets two
runs side by side, and `loops` relates success and cost to a task's length. The gate, drift, scores
and the report are built on this package.
"""
