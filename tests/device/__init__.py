"""`make test-device`: the checks for a machine that has a GPU or an NPU, and little else."""
