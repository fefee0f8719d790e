"""The records of the append-only log. Their JSON is part of the store's format."""
