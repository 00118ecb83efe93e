"""Prints what this machine has. It is a process of its own, so that the checks' parent holds no device."""

import json
import platform
import sys
import time

import torch

from raynpu.accelerators.choice import accelerator_class
from raynpu.accelerators.npu.node_checks import versions
from raynpu.config.loading import load_config
from raynpu.launch.local import local_devices

config = load_config([])
kind, count = local_devices(config)
if kind == "cpu":
    sys.exit("torch finds no GPU or NPU here. `raynpu doctor` says why.")
accelerator = accelerator_class(kind)(0, config.npu)
matrix = torch.ones(2048, 2048, device=accelerator.device)
(matrix @ matrix).sum().item()
started = time.perf_counter()
sum(matrix @ matrix for _ in range(4)).sum().item()
tflops = 8 * 2048**3 / (time.perf_counter() - started) / 1e12
facts = {"kind": kind, "count": count, "chip": accelerator.chip, "fp32_tflops": tflops}
print(json.dumps(facts | {"versions": versions() | {"python": platform.python_version()}}))
