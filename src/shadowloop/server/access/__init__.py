"""Who may send to `serve`, and who may read from it."""
