"""The MLflow loader of segmentation models. Logged models name this module, so it must keep its path."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raynpu.commands.predictor import Predictor

if TYPE_CHECKING:
    from torch import nn

    from raynpu.commands.predictor import Labels


class Segmentations:
    """An exported segmentation model with the interface of an MLflow pyfunc."""

    def __init__(self, folder: str) -> None:
        self._predictor = Predictor(folder, [])

    def get_raw_model(self) -> nn.Module:
        return self._predictor.model

    def predict(self, images: object, params: object = None) -> Labels:
        """Returns the labels of images or arrays. It takes no paths, which would let a server's clients read files."""
        return self._predictor.predict_values(images)


def _load_pyfunc(folder: str) -> Segmentations:
    """Loads an exported model. MLflow calls this function by name."""
    return Segmentations(folder)
