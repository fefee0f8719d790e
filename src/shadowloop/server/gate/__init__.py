"""The rollout gate: promote, hold or reject."""
