"""The run folder: its journals, its lease, its result and its status."""
