"""Settings that are each valid, and do not work together."""

from typing import Any

from raynpu.config.schema import Config, EngineConfig
from raynpu.errors import InputError


def check_combinations(config: Config[Any, Any]) -> None:
    engine = config.engine
    needs = {
        "compile": (engine.is_ddp, "engine.name=ddp"),
        "tensor_parallel": (engine.name == "fsdp", "engine.name=fsdp"),
        "shard_over": (engine.name == "fsdp", "engine.name=fsdp"),
        "offload_optimizer": (engine.stage > 0, "engine.name=deepspeed and a zero_stage from 1"),
        "offload_parameters": (engine.stage == 3, "engine.name=deepspeed and zero_stage=3"),
    }
    for name, (is_met, need) in needs.items():
        if not is_met and getattr(engine, name) != (default := EngineConfig.model_fields[name].default):
            raise InputError(
                f"engine.{name} works with {need} only, and the engine is {engine.label}. "
                f"Change that, or set engine.{name}={str(default).lower()}."
            )
    if isinstance(engine.shard_over, int) and engine.shard_over % engine.tensor_parallel:
        raise InputError(f"engine.shard_over must be a multiple of engine.tensor_parallel={engine.tensor_parallel}.")
    for section in ("eval", "checkpoint"):
        if getattr(config, section).every_epochs and any(p.batch_size or p.seq_len for p in config.train.phases):
            raise InputError(
                f"train.phases changes the steps in an epoch. Set {section}.every instead of every_epochs."
            )
    if config.cluster.worker_range:
        _check_groups(engine, *config.cluster.worker_range)


def _check_groups(engine: EngineConfig, least: int, most: int) -> None:
    if least < most and engine.tensor_parallel > 1:
        raise InputError("engine.tensor_parallel needs a fixed cluster.workers: an elastic run takes any count.")
    for name in ("tensor_parallel", "shard_over") if least == most else ():
        if isinstance(size := getattr(engine, name), int) and least % size:
            divisors = ", ".join(str(n) for n in range(1, min(least, 1024) + 1) if least % n == 0)
            below = least // size * size
            raise InputError(
                f"engine.{name}={size} does not divide cluster.workers={least}. "
                f"Set it to one of {divisors}, or the workers to {f'{below} or ' if below else ''}{below + size}."
            )
