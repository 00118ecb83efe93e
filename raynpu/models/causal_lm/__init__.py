"""transformers' causal language models."""
