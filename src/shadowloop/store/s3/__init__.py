"""A store in an S3 bucket. Only this package needs boto3."""
