-- Each agent's reference version.
SELECT agent, reference FROM stored.agents WHERE list_contains($agents, agent)
