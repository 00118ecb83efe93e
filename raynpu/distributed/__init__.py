"""Ranks, their process groups and collectives, and how a tensor is sharded over them."""
