"""Assembly on a Dask cluster."""
