"""What a layout takes in memory, traffic and time, and which ones suit a cluster. docs/planning.md has the sums."""
