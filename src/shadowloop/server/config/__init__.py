"""The tables of `shadowloop.toml`."""
