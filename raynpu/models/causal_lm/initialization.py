"""A transformers model's first weights: the family's own scheme, or one of GPT-NeoX's.

Each tensor has a seed of its own, so that it can be made alone and is the same however the model is sharded.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.data.order import derive_seed
from raynpu.distributed.meta_init import LazyWeights, give_values
from raynpu.errors import InputError
from raynpu.models.causal_lm.schema import InitScheme, ModelConfig

# The projections that write to the residual stream.
_OUTPUT_LAYERS = {"dense", "dense_4h_to_h", "o_proj", "out_proj", "down_proj", "c_proj", "fc2", "fc_out"}


def check_output_layers(meta_model: nn.Module, options: ModelConfig) -> None:
    if options.output_init and not any(_is_output(name) for name, _ in meta_model.named_parameters()):
        raise InputError(f"model.output_init: the output layers of the {options.family} family are not known.")


def initial_weights(unfilled: Any, options: ModelConfig, seed: int) -> LazyWeights:
    """`unfilled` is a model for this alone to use."""
    return LazyWeights(dict(unfilled.named_parameters()), partial(_initial, unfilled, options, seed))


def _initial(unfilled: Any, options: ModelConfig, seed: int, name: str) -> Tensor:
    parameter = unfilled.get_parameter(name)
    values = torch.full(parameter.shape, math.nan)
    # Biases and norms keep their zeros and ones.
    scheme = ((options.output_init if _is_output(name) else None) or options.init) if values.ndim == 2 else None
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("weights", seed, name))
        if scheme:
            _fill(values, scheme, unfilled.config)
            return values
        give_values(parameter, values)
        # As in transformers, a module's parents have the last word. Its other parameters have no values to set.
        path = [unfilled.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count("."), -1, -1)]
        for index, module in enumerate(path):
            next(owner for owner in path[index:] if hasattr(owner, "_init_weights"))._init_weights(module)
        values = parameter.detach()
        give_values(parameter, values.to("meta"))
    if values.sum().isnan():
        raise InputError(f"transformers gives no first values to {name} of a {options.family}. Set train.init_from.")
    return values


def _is_output(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_LAYERS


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
