"""The commands that a user runs before the first job: `doctor`, `selftest`, `inspect` and `rank-table`."""
