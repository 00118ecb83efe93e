"""Refuses settings that are valid alone and do not work together."""

from raynpu.config.engine import PARALLEL_AXES, EngineConfig
from raynpu.config.schema import Config
from raynpu.errors import InputError
from raynpu.plugins import is_import_path


def check_combinations(config: Config) -> None:
    engine = config.engine
    needs = {
        "compile": (engine.stage < 3, "DDP, FSDP, ZeRO-1 and ZeRO-2"),
        **dict.fromkeys((*PARALLEL_AXES, "shard_over"), (engine.name == "fsdp", "engine.name=fsdp")),
        "pipeline_chunks": (engine.pipeline_parallel > 1, "engine.pipeline_parallel above 1"),
        "pipeline_layers": (engine.pipeline_parallel > 1, "engine.pipeline_parallel above 1"),
        "offload_optimizer": (engine.stage > 0, "engine.name=deepspeed and a zero_stage from 1"),
        "offload_parameters": (engine.stage == 3, "engine.name=deepspeed and zero_stage=3"),
    }
    for name, (is_met, need) in needs.items():
        if not is_met and getattr(engine, name) != (default := EngineConfig.model_fields[name].default):
            raise InputError(
                f"engine.{name} works with {need} only, and the engine is {engine.label}. "
                f"Change that, or set engine.{name}={'null' if default is None else str(default).lower()}."
            )
    for name in ("tensor_parallel", "expert_parallel"):
        if isinstance(engine.shard_over, int) and engine.shard_over % getattr(engine, name):
            raise InputError(f"engine.shard_over must be a multiple of engine.{name}={getattr(engine, name)}.")
    if engine.offload_activations and engine.compile:
        raise InputError(
            "engine.offload_activations copies each tensor as it is saved, and under engine.compile a graph saves them "
            "all at its end. Set one of the two to false."
        )
    _check_pipeline(config)
    for section in ("eval", "checkpoint"):
        if getattr(config, section).every_epochs and any(p.batch_size or p.seq_len for p in config.train.phases):
            raise InputError(
                f"train.phases changes the steps in an epoch. Set {section}.every instead of every_epochs."
            )
    if config.cluster.worker_range:
        _check_groups(engine, *config.cluster.worker_range)


def _check_pipeline(config: Config) -> None:
    engine = config.engine
    chunks = engine.pipeline_parallel * engine.pipeline_chunks
    if engine.pipeline_layers is not None and len(engine.pipeline_layers) != chunks:
        raise InputError(
            f"engine.pipeline_layers has {len(engine.pipeline_layers)} entries, and needs {chunks}: "
            f"engine.pipeline_chunks={engine.pipeline_chunks} for each of {engine.pipeline_parallel} stages."
        )
    if engine.pipeline_parallel > 1 and is_import_path(config.optimizer.name):
        raise InputError(
            f"optimizer.name={config.optimizer.name} may keep state that spans its parameters, and a stage of "
            "engine.pipeline_parallel has only some of them. Use one of raynpu's optimizers, or no pipeline."
        )


def _check_groups(engine: EngineConfig, least: int, most: int) -> None:
    """Checks that the degrees of parallelism divide the least and the most workers."""
    for workers in (least, most):
        for name, degree in engine.degrees.items():
            _check_divides(name, degree, workers, workers)
        if workers % (replica := engine.replica_workers):
            axes = " with ".join(f"engine.{name}={degree}" for name, degree in engine.degrees.items())
            raise InputError(f"{axes} takes a multiple of {replica} workers, and cluster.workers has {workers}.")
    if least == most and isinstance(engine.shard_over, int):
        _check_divides("shard_over", engine.shard_over, least // engine.pipeline_parallel, least)


def _check_divides(name: str, size: int, ranks: int, workers: int) -> None:
    if ranks % size:
        divisors = ", ".join(str(n) for n in range(1, min(ranks, 1024) + 1) if ranks % n == 0)
        step = size * (workers // ranks)
        below = workers // step * step
        part = "" if ranks == workers else f"a stage's {ranks} of "
        raise InputError(
            f"engine.{name}={size} does not divide {part}cluster.workers={workers}. "
            f"Set it to one of {divisors}, or the workers to {f'{below} or ' if below else ''}{below + step}."
        )
