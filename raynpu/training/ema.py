"""An exponential moving average of the weights. Each rank averages the shards that it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.torch_private import foreach_lerp_
from raynpu.engines.base import Engine


class Ema:
    """Keeps the average. Without `train.ema_decay` it holds no tensors and does nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._decay = engine.options.config.train.ema_decay
        self._live: list[TensorShard] = []
        self.shards: list[TensorShard] = []
        self._follow_weights()
        engine.on_trainable_change = self._follow_weights

    def _follow_weights(self) -> None:
        """Starts an average for each new weight. A frozen LoRA weight needs none until a callback unfreezes it."""
        averages = {live.name: average for live, average in zip(self._live, self.shards, strict=True)}
        self._live = [shard for shard in self._engine.weights() if self._decay and shard.data.is_floating_point()]
        self.shards = [
            averages.get(live.name)
            or replace(live, name=live.name.replace("model/", "ema/", 1), data=live.data.clone())
            for live in self._live
        ]

    def restart(self) -> None:
        """Sets the average to the current weights."""
        for average, live in zip(self.shards, self._live, strict=True):
            average.data.copy_(live.data)

    def update(self, updates: int) -> None:
        if self._decay:
            # The decay starts low, so that the initial weights do not linger in it.
            decay = min(self._decay, (1 + updates) / (10 + updates))
            foreach_lerp_([shard.data for shard in self.shards], [shard.data for shard in self._live], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the averaged weights into the model for the duration of the block."""
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for average, live in zip(self.shards, self._live, strict=True):
            held = live.data.clone()
            live.data.copy_(average.data)
            average.data.copy_(held)
        if self._decay:
            self._engine.refresh()
