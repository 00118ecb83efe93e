"""Megatron's token files, on a disk or on S3."""
