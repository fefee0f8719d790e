"""Assembly on a Dask cluster. Its workers are sent facts, and need no access to the store."""
