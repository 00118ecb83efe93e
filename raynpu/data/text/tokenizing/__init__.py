"""Loads, compares and writes tokenizers, and encodes long texts quickly."""
