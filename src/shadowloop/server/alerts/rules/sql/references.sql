SELECT agent, reference FROM stored.agents
