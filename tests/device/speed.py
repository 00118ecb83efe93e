"""Prints the self-test's comparison of speeds. Takes the kind of device and its fp32 TFLOPS."""

import json
import sys

from raynpu.accelerators.choice import accelerator_class
from raynpu.config.loading import load_config
from raynpu.diagnostics.speed import compare_speeds
from raynpu.kernels.selection import select_kernels

config = load_config([])
accelerator = accelerator_class(sys.argv[1])(0, config.npu)
precision = accelerator.default_precision()
is_emulated = float(sys.argv[2]) < 1
kernels = select_kernels(config, accelerator, precision, print)
peak_tflops = accelerator.known_peak_tflops(precision)
print(json.dumps(compare_speeds(accelerator, kernels, precision, not is_emulated, peak_tflops)))
