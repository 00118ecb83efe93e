"""torch's DistributedDataParallel: every rank holds the whole model and optimizer."""

import warnings
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raynpu.engines.base import Engine, EngineOptions, Forward

# With the channels last, a 1x1 convolution's gradient has other strides on its axes of length 1, which costs nothing.
warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


class DdpEngine(Engine):
    def __init__(self, model: nn.Module, options: EngineOptions) -> None:
        super().__init__(model, options)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._wrapped = self._enclosure
        self._needs_wrapping = self.world.size > 1

    def accumulate(self, loss_of: Forward, loss_scale: float, last: bool) -> None:
        if self._needs_wrapping:
            self._wrap(loss_of)
        with nullcontext() if last or self.world.size == 1 else self._wrapped.no_sync():
            loss = self._wrapped(loss_of)
            (loss * loss_scale if loss_scale != 1 else loss).backward()

    def step(self, loss_scale: float) -> float:
        gradients = [parameter.grad for parameter in self._trainable if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        return self.optimizer.clipped_step(norm, loss_scale, self.options.config.train.grad_clip)

    def _wrap(self, loss_of: Forward) -> None:
        """Runs passes that are thrown away, to find out what DDP must be told and to let it settle."""
        self._needs_wrapping = False
        before = [buffer.clone() for _, buffer in self._buffers()]
        self.accumulate(loss_of, 1.0, last=True)
        has_unused = any(self.world.gather(any(parameter.grad is None for parameter in self._trainable)))
        self.optimizer.drop_gradients()
        # Newer torch renames `broadcast_buffers`, to a name that older torch lacks.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._wrapped = DistributedDataParallel(
                self._enclosure,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=has_unused,
            )
        # DDP regroups its buckets after one pass. From three ranks on that changes the order of its sums, so that
        # the first step after a resume would round differently.
        if self.world.size > 2:
            self.accumulate(loss_of, 1.0, last=True)
            self.optimizer.drop_gradients()
        for (_, buffer), value in zip(self._buffers(), before, strict=True):
            buffer.copy_(value)
