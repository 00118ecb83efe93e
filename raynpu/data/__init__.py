"""Which samples each rank takes at each step, and loading them ahead of it."""
