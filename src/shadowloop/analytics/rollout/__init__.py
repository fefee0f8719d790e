"""A candidate's rollout: the gate's ruling, and the pairs behind it."""
