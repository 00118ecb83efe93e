"""Reads the frozen weights of a LoRA run from its base model, since no checkpoint holds them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from raynpu.checkpoint.base_model import checked, differing
from raynpu.checkpoint.manifest import Base, DamagedCheckpoint, Manifest, read_manifest
from raynpu.checkpoint.shards import read_weights
from raynpu.distributed.read_once import read_once
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import EvalEngine
from raynpu.errors import InputError, RunFailed
from raynpu.models.lora.weights import plain_name
from raynpu.models.spec import ModelSpec
from raynpu.storage import Location


def read_base(base: Base, spec: ModelSpec) -> Mapping[str, Tensor]:
    """Returns the base model's weights under their own names. Each is read and verified when it is asked for."""
    if base.checkpoint is None:
        return checked(spec.pretrained_weights(str(base.pretrained), base.is_of_stock), base)
    folder = Location.parse(base.checkpoint)
    try:
        weights = read_weights(folder, read_manifest(folder), verify=False)
        return checked(spec.transferred(weights, None) if base.is_of_stock else weights, base)
    except DamagedCheckpoint as damage:
        reason = damage if folder.exists() else "it is gone"
        raise InputError(f"The base model {base} does not open: {reason}.") from None


def base_weight_names(
    model: nn.Module, base: Base, initial: Mapping[str, Tensor], saved: Manifest | None
) -> frozenset[str]:
    """Returns the names of the frozen parameters that have the base model's values, and so need no saving.

    The user's `build_model` may have changed or added others.
    """
    frozen = {name: plain_name(name) for name, parameter in model.named_parameters() if not parameter.requires_grad}
    if saved is not None:
        return frozenset(frozen).difference(saved.weights())
    if base.is_of_stock:
        return frozenset(frozen).difference(differing(initial, frozen, base))
    return frozenset(name for name, base_name in frozen.items() if base_name in base.tensors)


def fill_from_base(engine: EvalEngine, base: Base, spec: ModelSpec, saved: Manifest) -> list[TensorShard]:
    """Loads from the base model what the checkpoint lacks, and returns the shards that the checkpoint has.

    One example is a weight that a callback has just unfrozen.
    """
    weights = read_base(base, spec)
    shards = [*engine.weights(), *engine.base_weights()]

    def read(own: list[TensorShard]) -> None:
        for shard in own:
            shard.copy_whole(weights[plain_name(shard.name.removeprefix("model/"))])

    read_once([shard for shard in shards if shard.name not in saved.tensors], engine.world, read)
    return [shard for shard in shards if shard.name in saved.tensors]


class BaseGuard:
    """Detects a write by the user's code to a frozen LoRA weight, which a checkpoint would lose."""

    def __init__(self, engine: EvalEngine) -> None:
        self._engine = engine
        self._first = self._sums()

    def check(self) -> None:
        for name, sums in self._sums().items():
            if sums != self._first[name]:
                raise RunFailed(
                    f"{name.removeprefix('model/')} has changed while it was frozen, and a LoRA run does not save "
                    "such weights. Name its module in model.lora.train_modules, or set its requires_grad."
                )

    def _sums(self) -> dict[str, list[int]]:
        """Returns each frozen shard's sum and norm, computed on the device."""
        shards = [shard for shard in self._engine.base_weights() if shard.data.numel()]
        if not shards:
            return {}
        # A tensor's version counter would be cheaper, but misses a write through `.data`.
        sums = [torch.stack([shard.data.sum(dtype=torch.float32), shard.data.norm().float()]) for shard in shards]
        # The bits are compared, since a NaN does not equal itself.
        rows = torch.stack(sums).cpu().view(torch.int32).tolist()
        return {shard.name: row for shard, row in zip(shards, rows, strict=True)}
