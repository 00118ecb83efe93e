"""Ray Train as its documentation teaches it, with restarts from the last reported checkpoint."""

import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch.utils._pytree import tree_map_only

from benchmarks.peers.common import append, batches, language_model, log, settings


def loop(config):
    job = config["job"]
    rank = ray.train.get_context().get_world_rank()
    device = ray.train.torch.get_device()
    model = language_model(job).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    first = 1
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            state = torch.load(Path(saved, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"] + 1
    wrapped = ray.train.torch.prepare_model(model)
    append(Path(job.folder, "events.jsonl"), event="worker_started", rank=rank, pid=os.getpid())
    for step, batch in zip(range(first, job.steps + 1), batches(job), strict=False):
        loss = wrapped(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log(job, step, loss.detach())
        if step % 50 == 0:
            with tempfile.TemporaryDirectory() as saved:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state), Path(saved, "state.pt"))
                ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if rank == 0 else None)


if __name__ == "__main__":
    job = settings()
    ray.init(include_dashboard=False)
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"job": job},
        torch_config=ray.train.torch.TorchConfig(backend="hccl" if job.device == "npu" else None),
        scaling_config=ray.train.ScalingConfig(
            num_workers=job.workers, resources_per_worker={"NPU": 1} if job.device == "npu" else None
        ),
        run_config=ray.train.RunConfig(
            storage_path=job.folder, failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()
