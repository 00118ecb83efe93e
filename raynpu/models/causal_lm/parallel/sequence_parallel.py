"""Tensor parallelism with sequence parallelism (Korthikanti et al., 2022), for layers that are built like Llama's.

Attention and the dense feed-forward block gather the tokens and divide their heads and hidden units. Norms, routers and
experts work on a rank's own tokens. A call whose tokens are not divided takes all-reduces instead.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional
from transformers import PreTrainedModel

from raynpu.distributed.differentiable import all_reduce, gather_tokens, reduce_scatter_tokens
from raynpu.models.causal_lm.fused.experts import grouped_forwards
from raynpu.models.causal_lm.parallel.styles import sum_gradients, with_summed_gradient
from raynpu.models.causal_lm.token_split import SPLIT
from raynpu.models.lora.weights import MATRIX_A, plain_name


@dataclass(eq=False)
class _Layer:
    """The collectives of one decoder layer, as hooks and as the `forward` of its sharded linear layers."""

    group: ProcessGroup
    has_own_tokens: bool = False

    def begin(self, layer: nn.Module, arguments: object, keywords: dict[str, Any]) -> None:
        self.has_own_tokens = SPLIT in keywords and keywords[SPLIT].tensor is not None

    def enter_block(
        self, block: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
        if not self.has_own_tokens:
            return None
        if arguments:
            return (gather_tokens(arguments[0], self.group), *arguments[1:]), keywords
        return arguments, keywords | {"hidden_states": gather_tokens(keywords["hidden_states"], self.group)}

    def column_forward(self, linear: Any, hidden: Tensor) -> Tensor:
        bias = None if linear.bias is None else linear.bias.to_local()
        return functional.linear(hidden, linear.weight.to_local(), bias)

    def row_forward(self, linear: Any, hidden: Tensor) -> Tensor:
        add_up = reduce_scatter_tokens if self.has_own_tokens else all_reduce
        total = add_up(functional.linear(hidden, linear.weight.to_local()), self.group)
        return total if linear.bias is None else total + with_summed_gradient(linear.bias, self.group)


def divide(base_model: PreTrainedModel, styles: dict[str, str], mesh: DeviceMesh) -> None:
    """Shards the layers. `styles` maps the name of each linear layer to shard to "colwise" or "rowwise"."""
    for number, layer in enumerate(base_model.layers):
        collectives = _Layer(mesh.get_group())
        blocks = set()
        in_experts = {module for forward in grouped_forwards(layer) for module in forward.experts.modules()}
        layer.register_forward_pre_hook(collectives.begin, with_kwargs=True)
        for name, module in layer.named_modules(prefix=f"layers.{number}"):
            style = styles.get(name)
            if style == "colwise":
                _shard(module, ["weight", "bias"], 0, mesh)
                module.forward = partial(collectives.column_forward, module)
            elif style == "rowwise":
                _shard(module, ["weight"], 1, mesh)
                module.forward = partial(collectives.row_forward, module)
                if not f"{name}.weight".endswith(MATRIX_A):
                    blocks.add(base_model.get_submodule(plain_name(f"{name}.weight").rsplit(".", 2)[0]))
            # FSDP sums the experts' gradients, since it shards them over this group too.
            elif list(module.parameters(recurse=False)) and module not in in_experts:
                sum_gradients(module, mesh.get_group())
        for block in blocks:
            block.register_forward_pre_hook(collectives.enter_block, with_kwargs=True)


def _shard(linear: nn.Module, names: list[str], axis: int, mesh: DeviceMesh) -> None:
    for name in names:
        if (whole := getattr(linear, name)) is not None:
            own = distribute_tensor(whole.detach(), mesh, [Shard(axis)], src_data_rank=None)
            setattr(linear, name, nn.Parameter(own, whole.requires_grad))
