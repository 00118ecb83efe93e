"""GPT-NeoX's YAML as raynpu's. What a file leaves out takes NeoX's default, not raynpu's."""

from typing import Any

from raynpu.config.layers import flatten, nest
from raynpu.importers.conversion import Conversion
from raynpu.importers.neox.arguments import read_arguments
from raynpu.importers.neox.model import model_settings
from raynpu.importers.neox.training import data_settings, training_settings, with_pipeline


def convert(files: list[str], devices: int, overrides: dict[str, Any]) -> Conversion:
    """`overrides` are the user's flat settings, which settle what the files leave open."""
    notes: list[str] = []
    neox = read_arguments(files, notes)
    model = model_settings(neox, overrides, notes)
    settings: dict[str, Any] = {
        "task": "lm",
        **model,
        **data_settings(neox, overrides, notes),
        **training_settings(neox, devices, overrides, notes),
    }
    settings["engine"] = with_pipeline(settings["engine"], neox, model["model"]["family"], notes)
    # A null `checkpoint.keep` means all of them. Any other stands for a key that the files lack.
    stated = {name: value for name, value in flatten(settings) if value is not None or name == "checkpoint.keep"}
    return Conversion(nest(stated), notes)
