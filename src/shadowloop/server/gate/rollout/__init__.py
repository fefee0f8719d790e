"""The evidence behind a verdict, for the rollout and review pages."""
