"""The storage backend for an S3 bucket."""
