"""AutoGen AgentChat."""
