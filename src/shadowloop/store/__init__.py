"""Parquet files in one folder: append-only facts, and tables derived from them."""
