"""Finds image files, and reads their pixels, headers and coordinates."""
