"""torch's DistributedDataParallel: every rank holds the whole model and optimizer."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raynpu.data.loader import MicroBatch
from raynpu.engines.base import Engine, EngineOptions, LossOf, backward
from raynpu.parallel.apply import ParallelModel
from raynpu.plugins import is_import_path

# With the channels last, a 1x1 convolution's gradient has other strides on its axes of length 1, which costs nothing.
warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


class DdpEngine(Engine):
    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        super().__init__(parallel, options)
        self._trainable = list(self._trainable_masters().values())
        self._ddp: Any = None
        # A rank that skips a branch reduces its buckets later, so they cannot share a group with SyncBatchNorm.
        has_norms = any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules())
        may_interleave = has_norms and is_import_path(options.config.task) and self.world.size > 1
        self._group = self.world.second_group() if may_interleave else None

    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        *earlier, last = (partial(loss_of, micro_batch=each) for each in micro_batches)
        if self.world.size == 1:
            for forward in (*earlier, last):
                backward(self._wrapper(forward), loss_scale)
            return
        self._ddp = self._ddp or self._wrap()
        with self._ddp.no_sync():
            for forward in earlier:
                backward(self._ddp(forward), loss_scale)
        before = [parameter.grad for parameter in self._trainable]
        backward(self._ddp(last), loss_scale)
        # DDP waits for every parameter, and gives each that it has seen a new `grad`, a view of its bucket. The others
        # get zeros now. `find_unused_parameters` would cost a walk of the graph and a collective in every step.
        unused = [parameter for parameter, grad in zip(self._trainable, before, strict=True) if parameter.grad is grad]
        if unused:
            torch.autograd.backward(unused, [torch.zeros_like(parameter) for parameter in unused])

    def step(self, loss_scale: float) -> float:
        gradients = [parameter.grad for parameter in self._trainable if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        return self.optimizer.clipped_step(norm, loss_scale, self.options.config.train.grad_clip)

    def set_trainable(self, trainable_since: dict[str, int]) -> None:
        super().set_trainable(trainable_since)
        self._trainable = list(self._trainable_masters().values())
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()
            self._ddp = None

    def _wrap(self) -> DistributedDataParallel:
        # Newer torch renames `broadcast_buffers`, to a name that older torch lacks.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ddp = DistributedDataParallel(
                self._wrapper, broadcast_buffers=False, gradient_as_bucket_view=True, process_group=self._group
            )
        # DDP regroups its buckets by the order of the first backward pass, which from three ranks on decides how its
        # sums round. This pass has the same order whatever step the run resumes from: the parameters', reversed.
        if self.world.size > 2:
            ddp(lambda model: sum(parameter.sum() for parameter in self._trainable)).backward()
            self.optimizer.drop_gradients()
        return ddp
