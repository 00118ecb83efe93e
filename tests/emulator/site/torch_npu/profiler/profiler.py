"""The profiler, and the handler that writes its traces in Ascend's layout."""

import enum
import json
import os
import socket
from datetime import datetime
from pathlib import Path

import torch

from .scheduler import Schedule


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    NPU = enum.auto()


class profile:
    def __init__(
        self,
        *,
        activities=None,
        schedule=None,
        on_trace_ready=None,
        record_shapes=False,
        profile_memory=False,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=None,
        execution_trace_observer=None,
        custom_trace_id_callback=None,
        use_cuda=None,
    ):
        activities = list(activities or ProfilerActivity)
        if not all(isinstance(activity, ProfilerActivity) for activity in activities):
            raise TypeError("activities must be members of torch_npu.profiler.ProfilerActivity")
        switches = {
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "with_modules": with_modules,
        }
        self._options = {
            "activities": sorted(activity.name for activity in activities),
            "schedule": vars(schedule) if isinstance(schedule, Schedule) else None,
            "experimental_config": experimental_config._options if experimental_config else None,
            **switches,
        }
        # Held rather than subclassed: the real profiler lacks most of torch's methods, such as `key_averages`.
        self._recorder = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=(lambda _: on_trace_ready(self)) if on_trace_ready else None,
            **switches,
        )
        self.stopped = False

    @property
    def step_num(self):
        return self._recorder.step_num

    def start(self):
        self.stopped = False
        self._recorder.start()

    def step(self):
        if not self.stopped:
            self._recorder.step()

    def stop(self):
        if not self.stopped:
            self.stopped = True
            self._recorder.stop()

    def export_chrome_trace(self, output_path):
        self._recorder.export_chrome_trace(str(output_path))
        # Ascend's traces are bare lists of events.
        trace = Path(output_path)
        trace.write_text(json.dumps(json.loads(trace.read_text())["traceEvents"]))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, exe_type, exe_val, exc_tb):
        self.stop()


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
    # The real handler also falls back to the current folder when given anything but a string, even a Path.
    root = Path(dir_name if isinstance(dir_name, str) else ".").resolve()

    def write_trace(profiler):
        timestamp = datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        capture = root / f"{worker_name or socket.gethostname()}_{os.getpid()}_{timestamp}_ascend_pt"
        # Without analysis, only raw data is left, for Ascend's tools to convert later.
        folder = capture / ("ASCEND_PROFILER_OUTPUT" if analyse_flag else "FRAMEWORK")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "emulator_options.json").write_text(json.dumps(profiler._options, indent=2))
        if analyse_flag:
            profiler.export_chrome_trace(folder / "trace_view.json")

    return write_trace
