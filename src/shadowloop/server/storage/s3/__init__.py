"""The storage backend for an S3 bucket: `bucket` makes the requests, and `backend` builds on it."""
