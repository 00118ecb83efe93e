"""Loads the C++ half of the emulator."""

import os

import torch

torch.ops.load_library(os.environ["EMULATED_NPU_LIBRARY"])

await_work = torch.ops.emulated_npu.await_work
default_generator = torch.ops.emulated_npu.default_generator
host_alias = torch.ops.emulated_npu.host_alias
peek_device_count = torch.ops.emulated_npu.peek_device_count
seed_all_devices = torch.ops.emulated_npu.seed_all_devices
set_global_rank = torch.ops.emulated_npu.set_global_rank
