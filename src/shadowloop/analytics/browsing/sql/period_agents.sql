SELECT periods.*, reference FROM periods LEFT JOIN stored.agents USING (agent) ORDER BY agent
