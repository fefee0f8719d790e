"""Assembly on a Dask cluster: `executor` runs beside the store, and `worker` on the cluster."""
