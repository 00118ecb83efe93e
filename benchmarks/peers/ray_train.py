"""Ray Train as its documentation teaches it, with restarts from the last reported checkpoint."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train
import ray.train.torch
import torch


def log(path, **fields):
    with open(path, "a") as file:
        file.write(json.dumps({"time": time.time(), **fields}) + "\n")


def loop(config):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=256, max_position_embeddings=64, **sizes))
    optimizer, first = torch.optim.AdamW(model.parameters(), fused=True), 1
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            state = torch.load(Path(saved, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"] + 1
    wrapped = ray.train.torch.prepare_model(model)
    log(folder / "events.jsonl", event="worker_started", rank=rank, pid=os.getpid())
    for step in range(first, 10**6):
        tokens = torch.randint(256, (4, 64))
        wrapped(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            log(folder / "metrics.jsonl", step=step)
        if step % 50 == 0:
            with tempfile.TemporaryDirectory() as saved:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, Path(saved, "state.pt"))
                ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if rank == 0 else None)


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"folder": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=sys.argv[1], failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()
