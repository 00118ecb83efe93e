"""Logged MLflow models name this module as their loader, so it must keep its path."""

from typing import Any

from raynpu.commands.predictor import Predictor


class Segmentations:
    def __init__(self, folder: str) -> None:
        self._predictor = Predictor(folder, [])

    def get_raw_model(self) -> Any:
        return self._predictor.model

    def predict(self, images: Any, params: Any = None) -> Any:
        """It takes no paths, which would let a server's clients read its files."""
        return self._predictor.of_values(images)


def _load_pyfunc(folder: str) -> Segmentations:
    """MLflow calls this by name."""
    return Segmentations(folder)
