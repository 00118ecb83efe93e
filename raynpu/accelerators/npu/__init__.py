"""Huawei Ascend. Only `device`, `fused` and `profiler` import torch or torch_npu."""
