"""The `shadowloop` command."""
