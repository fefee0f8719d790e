"""Two runs side by side, with names or blind."""
