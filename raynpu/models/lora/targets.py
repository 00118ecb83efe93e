"""Chooses the layers that get an adapter, and the parameters that are trained in full."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from raynpu.errors import InputError
from raynpu.models.changes import has_hooks
from raynpu.models.lora.mixture import MixtureParts
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.weights import is_conv1d

# An expert's two first layers, which transformers stores as one.
_HALVES = ("gate_proj", "up_proj")
_JOINED = "gate_up_proj"
# In these families peft refuses `out_proj`, whose weight Mamba's kernels read directly.
_WITH_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class Targets(NamedTuple):
    """The names of the linear layers, and of the experts' stacked weights, that get an adapter."""

    layers: list[str]
    stacks: list[str]


def fully_trained_parameters(model: nn.Module, options: LoraConfig) -> set[nn.Parameter]:
    """Returns the parameters of the modules that `train_modules` names."""
    parameters: set[nn.Parameter] = set()
    for ending in options.train_modules:
        modules = [module for name, module in model.named_modules() if ends_with(name, ending)]
        found = {parameter for module in modules for parameter in module.parameters()}
        if not found:
            raise InputError(f"model.lora.train_modules has {ending}, and no module with parameters is called that.")
        parameters |= found
    return parameters


def find_targets(model: nn.Module, blocks: list[nn.Module], options: LoraConfig, mixture: MixtureParts) -> Targets:
    """Returns what to adapt. A layer that `build_model` has frozen gets no adapter."""
    whole = fully_trained_parameters(model, options)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    linear = {name: module for name, module in model.named_modules() if _is_linear(module)}
    # Merging an adapter into a tied weight would change that weight's other uses too.
    free = {
        name: layer
        for name, layer in linear.items()
        if layer.weight.requires_grad and layer.weight not in whole and uses[layer.weight] == 1
    }
    mixture = mixture if options.experts else MixtureParts()
    all_stacks = list(mixture.stacks)
    stacks = [name for name in all_stacks if (stack := model.get_parameter(name)).requires_grad and stack not in whole]
    if options.target_modules is None:
        in_routers = {module for router in mixture.routers for module in router.modules()}
        targets = [name for name in _inside(blocks, model, free) if free[name] not in in_routers]
        if getattr(getattr(model, "config", None), "model_type", None) in _WITH_MAMBA:
            targets = [name for name in targets if not ends_with(name, "out_proj")]
    else:
        _check_endings(options.target_modules, [*linear, *_with_halves(all_stacks)], [*free, *_with_halves(stacks)])
        targets = [name for name in free if _is_named(name, options.target_modules)]
        stacks = [name for name in stacks if _is_stack_named(name, options.target_modules)]
    if not targets and not stacks:
        raise InputError("model.lora finds no linear layer to adapt that is not frozen, tied or trained whole.")
    for name in targets:
        if has_hooks(free[name]) or "forward" in vars(free[name]):
            raise InputError(
                f"{name} has a hook or a replaced `forward`, which its adapter would bypass. "
                "Leave it out of model.lora.target_modules."
            )
    return Targets(targets, stacks)


def ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def _is_named(name: str, endings: list[str]) -> bool:
    return any(ends_with(name, ending) for ending in endings)


def _halves_of(stack: str) -> list[str]:
    """Returns the names of the two layers that a stack joins, or none."""
    return [stack.removesuffix(_JOINED) + half for half in _HALVES] if ends_with(stack, _JOINED) else []


def _with_halves(stacks: list[str]) -> list[str]:
    return [name for stack in stacks for name in (stack, *_halves_of(stack))]


def _is_stack_named(stack: str, endings: list[str]) -> bool:
    """Whether the endings name a stack of experts, or both of the layers that it joins."""
    named_halves = [half for half in _halves_of(stack) if _is_named(half, endings)]
    if len(named_halves) == 1 and not _is_named(stack, endings):
        raise InputError(
            f"model.lora.target_modules has only one of gate_proj and up_proj, and {stack} holds the two as one. "
            "Name both, or set model.lora.experts=false."
        )
    return bool(named_halves) or _is_named(stack, endings)


def _is_linear(module: nn.Module) -> bool:
    """Whether the module is a plain linear layer. Some routers derive from `nn.Linear`, and are not."""
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or is_conv1d(module)


def _inside(blocks: list[nn.Module], model: nn.Module, layers: dict[str, nn.Module]) -> list[str]:
    """Returns the layers within the blocks, or all layers if the task names no blocks, but never the output layer."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    inside = {module for block in blocks if block is not head for module in block.children()} or {model}
    inside = {module for part in inside for module in part.modules()}
    return [name for name, layer in layers.items() if layer in inside and layer is not head]


def _check_endings(endings: list[str], linear: list[str], free: list[str]) -> None:
    for ending in endings:
        if any(ends_with(name, ending) for name in free):
            continue
        if any(ends_with(name, ending) for name in linear):
            raise InputError(
                f"model.lora.target_modules has {ending}, whose weight is tied, frozen or trained whole, and so "
                "takes no adapter. model.lora.train_modules can train it whole."
            )
        choices = ", ".join(sorted({name.rpartition(".")[2] for name in free}))
        raise InputError(f"model.lora.target_modules has {ending}, which is no linear layer. These are: {choices}.")
