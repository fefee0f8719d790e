"""Take conversations out of the store: on request, and with age."""
