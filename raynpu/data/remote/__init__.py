"""Files on S3, read by range."""
