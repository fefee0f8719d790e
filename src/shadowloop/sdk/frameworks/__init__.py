"""One module a framework. Each is imported only when one of its agents is attached."""
