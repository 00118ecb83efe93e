"""Splits the images into training and held-out parts, with no copy on both sides."""
