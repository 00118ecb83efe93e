"""Runs torch_npu's profiler, which also records the AI Cores and HCCL."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch_npu

from raynpu.accelerators.base import NoTrace
from raynpu.config.schema import ProfileConfig

LEVELS = (
    torch_npu.profiler.ProfilerLevel.Level0,
    torch_npu.profiler.ProfilerLevel.Level1,
    torch_npu.profiler.ProfilerLevel.Level2,
)


@contextmanager
def record(options: ProfileConfig, folder: str, name: str) -> Iterator[None]:
    """Profiles the enclosed code into `folder`. Raises NoTrace if the profiler produces no trace."""
    # Level 0 collects no AI Core counters.
    counters = getattr(torch_npu.profiler.AiCMetrics, options.aic_metrics if options.level else "AiCoreNone")
    actions = torch_npu.profiler.ProfilerAction
    with torch_npu.profiler.profile(
        activities=[torch_npu.profiler.ProfilerActivity.CPU, torch_npu.profiler.ProfilerActivity.NPU],
        # Everything counts as one profiler step. Without a finished schedule it warns that the trace may be incomplete.
        schedule=lambda step: actions.NONE if step else actions.RECORD_AND_SAVE,
        on_trace_ready=torch_npu.profiler.tensorboard_trace_handler(dir_name=folder, worker_name=name),
        record_shapes=options.shapes,
        profile_memory=options.memory,
        with_stack=options.stacks,
        with_flops=options.flops,
        with_modules=options.modules,
        experimental_config=torch_npu.profiler._ExperimentalConfig(
            profiler_level=LEVELS[options.level], aic_metrics=counters, l2_cache=options.l2_cache
        ),
    ) as recording:
        yield
        recording.step()
    # torch_npu logs its failures instead of raising, so look at what it wrote.
    if not any(Path(folder).glob("*/PROF_*")):
        for empty_profile in Path(folder).iterdir():
            shutil.rmtree(empty_profile)
        raise NoTrace("CANN's profiler did not start")
    if not any(Path(folder).glob("*/ASCEND_PROFILER_OUTPUT/trace_view.json")):
        raise NoTrace("torch_npu could not make a trace of what it recorded")
