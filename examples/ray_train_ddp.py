"""A Ray Train script of one's own, with DDP on NPUs."""

import argparse
import tempfile

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raynpu


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    inputs = torch.randn(4, 64, 16)  # four batches, of which each worker takes a share
    inputs = inputs[:, dist.get_rank() :: dist.get_world_size()].to(ray.train.torch.get_device())

    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first_epoch = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(f"{folder}/state.pt", map_location="cpu")
        model.module.load_state_dict(state["module"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, 4):
        for batch in inputs:
            loss = nn.functional.mse_loss(model(batch), batch.mean(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if dist.get_rank() == 0:
                state = {"module": model.module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, f"{folder}/state.pt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"epoch": epoch, "loss": mean_loss.item()}, checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8, choices=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--storage", help="a folder or URI that every node reaches")
    arguments = parser.parse_args()
    trainer = ray.train.torch.TorchTrainer(
        train,
        torch_config=raynpu.HcclConfig(),
        scaling_config=ray.train.ScalingConfig(num_workers=arguments.workers, resources_per_worker={"NPU": 1}),
        run_config=ray.train.RunConfig(
            storage_path=arguments.storage, failure_config=ray.train.FailureConfig(max_failures=2)
        ),
    )
    result = trainer.fit()
    print(result.metrics, result.checkpoint)
