"""Pairs images with their labels, for each value of `data.layout`."""
