SELECT agent, count(*) AS runs FROM stored.runs WHERE source <> 'shadow' GROUP BY agent
