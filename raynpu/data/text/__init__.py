"""Turns text corpora into samples of tokens: reading, tokenizing, token files and mixtures."""
