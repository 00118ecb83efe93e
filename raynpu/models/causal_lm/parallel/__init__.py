"""Tensor, context, expert and pipeline parallelism for a transformers model."""
