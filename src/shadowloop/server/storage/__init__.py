"""The store: its files, commits and locks, on a disk or on S3."""
