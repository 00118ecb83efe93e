"""`doctor`, `selftest`, `inspect` and `rank-table`: what a user runs before the first job."""
