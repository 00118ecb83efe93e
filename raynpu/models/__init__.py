"""Builds, transforms and exports models, independently of the task that trains them."""
