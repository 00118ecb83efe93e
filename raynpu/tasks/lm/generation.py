"""The MLflow loader of language models. Logged models name this module, so it must keep its path."""

from raynpu.models.causal_lm.generation import TextContinuations


def _load_pyfunc(folder: str) -> TextContinuations:
    """Loads an exported model. MLflow calls this function by name."""
    return TextContinuations(folder)
