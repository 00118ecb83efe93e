"""torch_npu's profiler, which also records the AI Cores and HCCL."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch_npu

from raynpu.config.schema import ProfileConfig

LEVELS = (
    torch_npu.profiler.ProfilerLevel.Level0,
    torch_npu.profiler.ProfilerLevel.Level1,
    torch_npu.profiler.ProfilerLevel.Level2,
)


@contextmanager
def record(options: ProfileConfig, folder: str, name: str) -> Iterator[None]:
    # Level 0 collects no AI Core counters.
    counters = getattr(torch_npu.profiler.AiCMetrics, options.aic_metrics if options.level else "AiCoreNone")
    with torch_npu.profiler.profile(
        activities=[torch_npu.profiler.ProfilerActivity.CPU, torch_npu.profiler.ProfilerActivity.NPU],
        on_trace_ready=torch_npu.profiler.tensorboard_trace_handler(dir_name=folder, worker_name=name),
        record_shapes=options.shapes,
        profile_memory=options.memory,
        with_stack=options.stacks,
        with_flops=options.flops,
        with_modules=options.modules,
        experimental_config=torch_npu.profiler._ExperimentalConfig(
            profiler_level=LEVELS[options.level], aic_metrics=counters, l2_cache=options.l2_cache
        ),
    ):
        yield
