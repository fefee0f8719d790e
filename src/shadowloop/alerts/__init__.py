"""Rules that watch the views, the state of their alerts, and delivery."""
