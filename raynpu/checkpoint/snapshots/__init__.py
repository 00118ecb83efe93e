"""Snapshots: checkpoints in a node's shared memory, with a copy on another node."""
