"""Two runs side by side, openly or blind."""
