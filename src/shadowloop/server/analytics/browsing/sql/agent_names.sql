-- Returns the names of the busiest agents.
SELECT agent FROM listed_runs GROUP BY agent ORDER BY count(*) DESC, agent LIMIT 200
