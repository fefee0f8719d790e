"""DuckDB views over the assembled tables, and the report."""
