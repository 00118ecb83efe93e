"""Logged MLflow models name this module as their loader, so it must keep its path."""

from raynpu.models.causal_lm.generation import TextContinuations


def _load_pyfunc(folder: str) -> TextContinuations:
    """MLflow calls this by name."""
    return TextContinuations(folder)
