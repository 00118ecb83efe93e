"""Conversations: their file formats, their tokens and targets, and their packing."""
