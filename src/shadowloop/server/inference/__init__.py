"""Works out a first configuration from recorded traffic, for `shadowloop init`.

`traffic` reads a sample. `effects`, `errors`, `arguments` and `ordering` each draw one kind of
conclusion from it, and `document` writes those as commented TOML.
"""
