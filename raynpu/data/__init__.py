"""Decides which samples each rank takes at each step, and loads them ahead of time."""
