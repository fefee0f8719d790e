"""The store: an append-only log of facts and the tables derived from it, on a disk or on S3.

Read the modules in this order:

1. `store` opens a store. `backend` is the interface to its files, which `local` and `s3` implement.
2. `fact_writer` commits the facts that `ingest` made. Each commit is one Parquet file
   (`fact_file`), named for the commits that it holds (`ranges`). Small files are merged later.
3. `fact_reader` gives the pipeline the facts that it has not yet assembled.
4. `segments` stores the rows that the pipeline made of them, and opens them for DuckDB.

`checksums` and `state_files` detect damage, and `tasks` runs background work.
"""
