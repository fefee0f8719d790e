-- The agents that a suite could be drawn from.
SELECT agent, count(*) AS runs FROM stored.runs WHERE source IN ('live', 'human') GROUP BY agent
