"""Creates the engine that a config names. Each is imported only when it is used, since DeepSpeed takes seconds."""

from torch import nn

from raynpu.config.schema import Config
from raynpu.engines.base import Engine, EngineOptions, EvalEngine
from raynpu.parallel.apply import ParallelModel


def evaluates_with_fsdp(config: Config, model: nn.Module, workers: int) -> bool:
    """Returns whether a job that only evaluates shards the model with FSDP.

    That includes ZeRO-3, which cannot run without an optimizer. Its model stays whole if FSDP cannot shard it.
    """
    cannot_shard = config.engine.stage == 3 and any(parameter.ndim == 0 for parameter in model.parameters())
    return config.engine.shards_weights and workers > 1 and not cannot_shard


def create_eval_engine(parallel: ParallelModel, options: EngineOptions) -> EvalEngine:
    if not parallel.fsdp_units:
        return EvalEngine(parallel, options)
    from raynpu.engines.fsdp import FsdpEvalEngine
    from raynpu.engines.pipeline import PipelineEvalEngine

    return (PipelineEvalEngine if parallel.stage else FsdpEvalEngine)(parallel, options)


def create_engine(parallel: ParallelModel, options: EngineOptions) -> Engine:
    engine: Engine
    if options.config.engine.stage:
        from raynpu.engines.zero import ZeroEngine

        engine = ZeroEngine(parallel, options)
    elif parallel.fsdp_units:
        from raynpu.engines.fsdp import FsdpEngine
        from raynpu.engines.pipeline import PipelineEngine

        engine = (PipelineEngine if parallel.stage else FsdpEngine)(parallel, options)
    else:
        from raynpu.engines.ddp import DdpEngine

        engine = DdpEngine(parallel, options)
    engine.prepare_optimizer()
    return engine
