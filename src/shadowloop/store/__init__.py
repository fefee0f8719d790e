"""Parquet files in a folder or a bucket: append-only facts, and tables derived from them."""
