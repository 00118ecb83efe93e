"""Makes a transformers model's initial weights, by the family's own scheme or by one of GPT-NeoX's.

Each tensor has its own seed, so that it can be made alone and is the same however the model is sharded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from raynpu.data.order import derive_seed
from raynpu.data.seeding import seeded
from raynpu.distributed.meta_init import LazyWeights, materialize
from raynpu.errors import InputError
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.schema import InitScheme, ModelConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# The projections that write to the residual stream.
_OUTPUT_LAYERS = {"dense", "dense_4h_to_h", "o_proj", "out_proj", "down_proj", "c_proj", "fc2", "fc_out"}
# 1 GB in fp32.
_GROUP_ELEMENTS = 1 << 28
_NO_GROUP = -1


def check_output_layers(meta_model: nn.Module, options: ModelConfig) -> None:
    if options.output_init and not any(_is_output(name) for name, _ in meta_model.named_parameters()):
        raise InputError(f"model.output_init: the output layers of the {options.family} family are not known.")


def initial_weights(meta_model: PreTrainedModel, options: ModelConfig, seed: int) -> LazyWeights:
    """Returns the initial weights, each made when it is read. This modifies `meta_model`, so pass a separate copy."""
    return LazyWeights(dict(meta_model.named_parameters()), partial(_initial, meta_model, options, seed))


def weights_by_construction(
    construct: Callable[[], nn.Module], meta_model: PreTrainedModel, options: ModelConfig, seed: int
) -> LazyWeights:
    """Returns the initial weights of a user's model class, whose `__init__` may set values in any way.

    That class is built once for each group of parameters, with all other parameters on the meta device.
    """
    groups = _groups_of(construct)

    @lru_cache(maxsize=1)
    def build(group: int | None) -> dict[str, Tensor]:
        model, _ = _construct_with(construct, group, derive_seed("weights", seed, str(group)))
        return {name: parameter.detach() for name, parameter in model.named_parameters()}

    def initial(name: str) -> Tensor:
        if _scheme_of(name, shapes[name], options):
            return _by_scheme(name, shapes[name], config, options, seed)
        return build(groups.get(name))[name].clone()

    shapes = {name: parameter.shape for name, parameter in meta_model.named_parameters()}
    config = meta_model.config
    return LazyWeights(shapes, initial)


def _groups_of(construct: Callable[[], nn.Module]) -> dict[str, int]:
    """Maps each parameter's name to its group. A parameter that was copied, and so never registered, is left out."""
    model, registered = _construct_with(construct, _NO_GROUP, 0)
    return {name: registered[parameter] for name, parameter in model.named_parameters() if parameter in registered}


def _construct_with(
    construct: Callable[[], nn.Module], group: int | None, seed: int
) -> tuple[nn.Module, dict[Tensor, int]]:
    """Builds the model with values in one group only, or in all for None. Also returns each parameter's group."""
    registered: dict[Tensor, int] = {}
    elements = 0

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        nonlocal elements
        if parameter not in registered:
            own_group = elements // _GROUP_ELEMENTS
            elements = elements + parameter.numel()
            if group not in (None, own_group):
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            registered[parameter] = own_group
        return parameter

    with seeded(seed), register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
        return construct(), registered


def _initial(meta_model: PreTrainedModel, options: ModelConfig, seed: int, name: str) -> Tensor:
    """Returns one parameter's initial values."""
    parameter = meta_model.get_parameter(name)
    if _scheme_of(name, parameter.shape, options):
        return _by_scheme(name, parameter.shape, meta_model.config, options, seed)
    values = torch.full(parameter.shape, math.nan)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("weights", seed, name))
        materialize(parameter, values)
        # As in transformers, a parent's initialization overrides its child's. Other parameters stay on meta.
        path = [meta_model.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count("."), -1, -1)]
        for index, module in enumerate(path):
            transformers_private.init_weights(module, path[index + 1 :])
        values = parameter.detach()
        materialize(parameter, values.to("meta"))
    if values.sum().isnan():
        raise InputError(f"transformers gives no first values to {name} of a {options.family}. Set train.init_from.")
    return values


def _scheme_of(name: str, shape: torch.Size, options: ModelConfig) -> InitScheme | None:
    # Biases and norms keep their zeros and ones.
    if len(shape) != 2 and not (len(shape) == 3 and "experts" in name.split(".")):
        return None
    return options.output_init if options.output_init and _is_output(name) else options.init


def _by_scheme(name: str, shape: torch.Size, config: PreTrainedConfig, options: ModelConfig, seed: int) -> Tensor:
    values = torch.empty(shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("weights", seed, name))
        for matrix in values.view(-1, *shape[-2:]):
            _fill(matrix, _scheme_of(name, shape, options), config)
    return values


def _is_output(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_LAYERS


def _fill(matrix: Tensor, scheme: InitScheme | None, config: PreTrainedConfig) -> None:
    layers = config.num_hidden_layers
    width = config.hidden_size
    std = getattr(config, "initializer_range", 0.02)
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
