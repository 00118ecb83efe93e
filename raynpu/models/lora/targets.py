"""Chooses the layers that get an adapter, and the parameters that are trained in full."""

from collections import Counter

from torch import nn

from raynpu.errors import InputError
from raynpu.models.changes import has_hooks
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.weights import is_transposed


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


def target_layers(model: nn.Module, blocks: list[nn.Module], options: LoraConfig) -> list[str]:
    """Returns the names of the layers to adapt. A layer that `build_model` has frozen gets no adapter."""
    whole = fully_trained_parameters(model, options)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    linear = {name: module for name, module in model.named_modules() if _is_linear(module)}
    # Merging an adapter into a tied weight would change that weight's other uses too.
    free = {
        name: layer
        for name, layer in linear.items()
        if layer.weight.requires_grad and layer.weight not in whole and uses[layer.weight] == 1
    }
    if options.target_modules is None:
        targets = _inside(blocks, model, free)
    else:
        _check_endings(options.target_modules, list(linear), list(free))
        targets = [name for name in free if any(ends_with(name, ending) for ending in options.target_modules)]
    if not targets:
        raise InputError("model.lora finds no linear layer to adapt that is not frozen, tied or trained whole.")
    for name in targets:
        if has_hooks(free[name]) or "forward" in vars(free[name]):
            raise InputError(
                f"{name} has a hook or a replaced `forward`, which its adapter would bypass. "
                "Leave it out of model.lora.target_modules."
            )
    return targets


def ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def _is_linear(module: nn.Module) -> bool:
    """Whether the module is a plain linear layer. Some routers derive from `nn.Linear`, and are not."""
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or is_transposed(module)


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
