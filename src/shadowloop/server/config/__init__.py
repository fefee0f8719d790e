"""The tables of `shadowloop.toml`, as validated and immutable records.

`file.load_config` reads the file into a `root.Config`. The docstring of each field is also that
key's entry in the manual's configuration reference.
"""
