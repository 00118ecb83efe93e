"""Reads documents and records from text, JSON and Parquet files."""
