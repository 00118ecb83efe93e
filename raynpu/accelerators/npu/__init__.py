"""Huawei Ascend. Only `device` and `profiler` import torch or torch_npu."""
