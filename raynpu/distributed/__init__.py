"""Ranks, their process groups, and how a tensor is spread over them."""
