"""GPT-NeoX's schemes for the initial weights, for any transformers model."""

import math
from typing import Any

from torch import Tensor, nn

from raynpu.errors import InputError
from raynpu.tasks.lm.schema import InitScheme, ModelConfig

# The projections that write to the residual stream.
_OUTPUT_LAYERS = {"dense", "dense_4h_to_h", "o_proj", "out_proj", "down_proj", "c_proj", "fc2", "fc_out"}


def initialize(model: Any, options: ModelConfig) -> None:
    """Matrices only: biases and norms keep their zeros and ones."""
    matrices = {name: value for name, value in model.named_parameters() if value.ndim == 2}
    outputs = {name for name in matrices if name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_LAYERS}
    if options.output_init and not outputs:
        raise InputError(f"model.output_init: the output layers of the {options.family} family are not known.")
    for name, matrix in matrices.items():
        scheme = (options.output_init if name in outputs else None) or options.init
        if scheme and not matrix.is_meta:
            _fill(matrix, scheme, model.config)


def _fill(matrix: Tensor, scheme: InitScheme, config: Any) -> None:
    layers, width, std = config.num_hidden_layers, config.hidden_size, getattr(config, "initializer_range", 0.02)
    deviations = {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "small_init": math.sqrt(2 / (5 * width)),
        "wang_init": 2 / (layers * math.sqrt(width)),
    }
    if scheme in deviations:
        nn.init.normal_(matrix, std=deviations[scheme])
    elif scheme == "xavier_uniform":
        nn.init.xavier_uniform_(matrix)
    elif scheme == "xavier_normal":
        nn.init.xavier_normal_(matrix)
    else:
        nn.init.orthogonal_(matrix, math.sqrt(2 / (layers if scheme == "scaled_orthogonal" else 1)))
