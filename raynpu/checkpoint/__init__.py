"""One checkpoint format for every engine and worker count. docs/checkpoints.md specifies it."""
