"""Converts GPT-NeoX's YAML to a raynpu config. A key that the files omit takes NeoX's default, not raynpu's."""

from raynpu.config.layers import Tree, flatten, nest
from raynpu.importers.conversion import Conversion
from raynpu.importers.neox.arguments import read_arguments
from raynpu.importers.neox.model import model_settings
from raynpu.importers.neox.training import data_settings, training_settings, with_pipeline


def convert(files: list[str], devices: int, overrides: Tree) -> Conversion:
    """Converts the files for a run on `devices` devices.

    `overrides` holds the user's raynpu settings by dotted key. They decide what the files leave open.
    """
    notes: list[str] = []
    neox = read_arguments(files, notes)
    model = model_settings(neox, overrides, notes)
    settings: Tree = {
        "task": "lm",
        **model,
        **data_settings(neox, overrides, notes),
        **training_settings(neox, devices, overrides, notes),
    }
    settings["engine"] = with_pipeline(settings["engine"], neox, model["model"]["family"], notes)
    # A null `checkpoint.keep` means keep every checkpoint. Any other null stands for a key that the files omit.
    stated = {name: value for name, value in flatten(settings) if value is not None or name == "checkpoint.keep"}
    return Conversion(nest(stated), notes)
