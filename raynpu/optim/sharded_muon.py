"""Muon for FSDP and ZeRO. Weights and momentum stay sharded, and each update is orthogonalized whole by one rank."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from raynpu.config.optimization import MuonConfig
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.torch_private import foreach_add_, foreach_lerp_, foreach_mul_
from raynpu.distributed.world import World
from raynpu.optim.base import gradient_of
from raynpu.optim.matrix_exchange import Exchange, plan_exchanges, sharing_group
from raynpu.optim.muon import orthogonalized_each, step_size


class _Place(NamedTuple):
    """Where a matrix's shard lies in the tensor that is updated, which under ZeRO holds other matrices too."""

    master: Tensor
    offset: int
    size: int
    shape: tuple[int, ...]

    def within(self, tensor: Tensor) -> Tensor:
        """Returns a view of the shard's elements in a tensor that is laid out like `master`."""
        return tensor.view(-1).narrow(0, self.offset, self.size)


class ShardedMuon(torch.optim.Optimizer):
    def __init__(self, groups: ParamsT, config: MuonConfig, dtype: torch.dtype, world: World) -> None:
        super().__init__(groups, {"lr": config.lr})
        self._config = config
        self._world = world
        self._empty = torch.empty(0, dtype=dtype, device=world.accelerator.device)
        self._group: ProcessGroup | None = None
        self._has_group = False
        self._places: dict[str, _Place] = {}
        # The exchanges for the tensors that are updated together, by one of those tensors.
        self._exchanges: dict[Tensor, list[Exchange]] = {}

    def plan(self, shards: dict[str, TensorShard], masters: dict[str, Tensor], one_at_a_time: bool) -> None:
        """Plans the exchanges. All ranks call this before the first step, and whenever other matrices train.

        `shards` has the frozen matrices too, so that one process group serves the whole run. `masters` has those that
        train. `one_at_a_time` is for ZeRO, which steps each flat partition separately.
        """
        if not self._has_group:
            self._group = sharing_group(self._world, shards)
            self._has_group = True
        self._places = {}
        batches: defaultdict[Tensor, dict[str, TensorShard]] = defaultdict(dict)
        for name in sorted(masters):
            master = masters[name]
            shard = shards[name]
            offset = int(shard.data.storage_offset() - master.storage_offset())
            self._places[name] = _Place(master, offset, shard.data.numel(), shard.shape)
            batches[master if one_at_a_time else next(iter(masters.values()))][name] = shard
        exchanges = plan_exchanges(list(batches.values()), self._group, self._empty.device)
        self._exchanges = dict(zip(batches, exchanges, strict=True))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rates: dict[Tensor, float] = {}
        for group in self.param_groups:
            rates |= dict.fromkeys(group["params"], group["lr"])
            if masters := [master for master in group["params"] if master.numel()]:
                foreach_mul_(masters, 1 - group["lr"] * group["weight_decay"])
                gradients = [gradient_of(m) for m in masters]
                momenta = [self.state[m]["momentum_buffer"] for m in masters]
                foreach_lerp_(momenta, gradients, 1 - self._config.momentum)
        for master, exchanges in self._exchanges.items():
            if master in rates:
                for exchange in exchanges:
                    self._update(exchange, rates)

    def _update(self, exchange: Exchange, rates: dict[Tensor, float]) -> None:
        """Gathers an exchange's matrices on their owners, orthogonalizes them there, and updates the shards."""
        places = [self._places[name] for name in exchange.sent]
        wholes = orthogonalized_each(exchange.gather(self._nesterov_momentum(places)), self._config.rounds)
        updates = exchange.scatter(wholes, self._empty)
        if not places:
            return
        by_size: defaultdict[float, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        # An offloaded master is on the host.
        parts = updates.to(places[0].master.device).float().split([place.size for place in places])
        for place, part in zip(places, parts, strict=True):
            weights, changes = by_size[step_size(rates[place.master], place.shape)]
            weights.append(place.within(place.master))
            changes.append(part)
        for size, (weights, changes) in by_size.items():
            foreach_add_(weights, changes, alpha=-size)

    def _nesterov_momentum(self, places: list[_Place]) -> Tensor:
        """Returns these shards' Nesterov momentum, concatenated, in Newton-Schulz's dtype and on its device."""
        if not places:
            return self._empty
        gradients = torch.cat([place.within(gradient_of(place.master).contiguous()) for place in places])
        momenta = torch.cat([place.within(self.state[place.master]["momentum_buffer"]) for place in places])
        return gradients.lerp_(momenta, self._config.momentum).to(self._empty)
