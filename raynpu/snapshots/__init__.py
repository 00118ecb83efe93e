"""Snapshots: checkpoints whose shards, called segments, are in the nodes' shared memory."""
