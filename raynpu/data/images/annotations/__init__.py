"""Reads the files that labelling tools write."""
