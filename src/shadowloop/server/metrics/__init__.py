"""The figures of `/metrics`."""
