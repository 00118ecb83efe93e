"""Corpora as token samples: documents, tokenizers, token files and mixtures."""
