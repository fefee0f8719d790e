"""Tools that are called through an MCP session."""
