"""The rollout gate. `reading.read_gate` is the way in."""
