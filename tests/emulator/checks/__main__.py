"""Runs each module's checks in the order of their definition. With STORE set, this process is one of two ranks."""

import importlib
import os
import sys

import torch

if store := os.environ.get("STORE"):
    torch.npu.set_device(rank := int(os.environ["RANK"]))
    torch.distributed.init_process_group("hccl", f"file://{store}", world_size=2, rank=rank)
for module in sys.argv[1:]:
    for name, check in vars(importlib.import_module(f"{__package__}.{module}")).items():
        if name.startswith("check_"):
            check()
print("all passed")
