"""A Ray Train script of one's own, with DeepSpeed's ZeRO-2 on NPUs."""

import argparse
import tempfile

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raynpu

DEEPSPEED = {
    "train_batch_size": 64,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
    "zero_allow_untested_optimizer": True,
}


def train():
    import deepspeed  # here, because it looks for the devices, and the driver may have none

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    inputs = torch.randn(4, 64, 16)  # four batches, of which each worker takes a share
    inputs = inputs[:, dist.get_rank() :: dist.get_world_size()].to(ray.train.torch.get_device())

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=DEEPSPEED)
    first_epoch = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            _, state = engine.load_checkpoint(folder, tag="state")
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, 4):
        for batch in inputs:
            loss = nn.functional.mse_loss(engine(batch), batch.mean(1, keepdim=True))
            engine.backward(loss)
            engine.step()
        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        # Each worker saves its shard, and Ray Train merges their folders.
        with tempfile.TemporaryDirectory() as folder:
            engine.save_checkpoint(folder, tag="state", client_state={"epoch": epoch})
            ray.train.report({"epoch": epoch, "loss": mean_loss.item()}, ray.train.Checkpoint.from_directory(folder))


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
