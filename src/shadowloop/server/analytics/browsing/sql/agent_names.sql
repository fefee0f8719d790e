SELECT agent FROM listed GROUP BY agent ORDER BY count(*) DESC, agent LIMIT 200
