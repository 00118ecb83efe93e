"""Scores each sample exactly once, on any number of ranks."""

from contextlib import closing
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from raynpu.data.loader import Batches, prefetch
from raynpu.engines.base import Engine
from raynpu.tasks.base import Task
from raynpu.training.link import Link


def evaluate(task: Task, engine: Engine, link: Link) -> dict[str, float] | None:
    """The task's metrics under the split's name, or None if the run was asked to stop meanwhile."""
    config, world, layout = task.config, engine.world, engine.options.layout
    samples = task.dataset(config.eval.split)
    assert samples is not None
    count = min(len(samples), config.eval.max_samples or len(samples))
    batches = Batches(samples, task.collate, layout, world.dp_rank, limit=count)
    totals: dict[str, Tensor] = {}
    link.mark("evaluation", slow=True)
    engine.share_buffers()
    training_modes = [(module, module.training) for module in engine.model.modules()]
    engine.model.eval()
    try:
        with closing(prefetch(batches, range(-(-count // layout.batch_size)), config.train.loader_workers)) as loader:
            for micro_batches in loader:
                link.mark("evaluation", slow=True)
                for micro_batch in micro_batches:
                    data = tree_map_only(Tensor, world.accelerator.to_device, micro_batch.data)
                    for name, value in engine.infer(partial(_score, task, data)).items():
                        wide = value.cpu().to(torch.float64 if value.is_floating_point() else torch.int64)
                        total = totals.setdefault(name, torch.zeros_like(wide))
                        if micro_batch.samples:
                            total += wide
                if world.start_sum(torch.tensor([int(link.stop_requested)])).result()[0]:
                    return None
    finally:
        for module, training in training_modes:
            module.training = training
    sums = {name: world.sum_on_host(totals[name]) for name in sorted(totals)}
    return {f"{config.eval.split}/{name}": value for name, value in task.summarize(sums).items()}


def _score(task: Task, data: object, model: torch.nn.Module) -> dict[str, Tensor]:
    return task.evaluate(model, data)
